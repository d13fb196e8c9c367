"""`vllm-logits export`: a store as Parquet."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from vllm_logits.cli.terminal import check_writable, fail, needing, reporting, say
from vllm_logits.store import open_store


class Layout(enum.StrEnum):
    records = "records"
    axolotl = "axolotl"


def export(
    store: Annotated[Path, typer.Argument(help="A folder that dump wrote.")],
    file: Annotated[Path, typer.Argument(help="The Parquet file to write.")],
    layout: Annotated[Layout, typer.Option(help="Our arrays, or Axolotl's.")] = Layout.records,
    top_k: Annotated[int | None, typer.Option(min=1, help="For the axolotl layout.")] = None,
) -> None:
    """Write a store as Parquet, with a row for each record."""
    check_writable(file)
    if top_k and layout != Layout.axolotl:
        fail("--top-k needs --layout axolotl.")
    if file.resolve().parent == store.resolve() and file.suffix != ".parquet":
        fail(f"{file} could replace a file of the store. Give a name that ends in .parquet.")
    with reporting():
        with needing("parquet"):
            from vllm_logits.store.export import export
        export(records := open_store(store), file, layout, top_k)
    say(f"Wrote {len(records):,} records to {file}")
