"""`vllm-logits export`: converts a store into a file that other tools read."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from vllm_logits.cli.terminal import check_writable, fail, needing, reporting, say
from vllm_logits.store import anserini, open_store

Layout = Literal["records", "axolotl", "anserini", "speculators"]


def export(
    store: Annotated[Path, typer.Argument(help="A folder that dump wrote.")],
    file: Annotated[Path, typer.Argument(help="The file to write, or for speculators the folder.")],
    layout: Annotated[Layout, typer.Option(help="Our arrays, or a tool's.")] = "records",
    top_k: Annotated[int | None, typer.Option(min=1, help="For the axolotl layout.")] = None,
) -> None:
    """Write a store as Parquet, with a row for each record; or in another tool's layout."""
    if layout != "speculators":
        check_writable(file)
    if top_k and layout != "axolotl":
        fail("--top-k needs --layout axolotl.")
    if layout == "anserini" and file.suffix == ".parquet":
        fail("--layout anserini writes JSON Lines. Give a name that ends in .jsonl.")
    if layout == "speculators":
        return _for_speculators(store, file)
    if file.resolve().parent == store.resolve() and file.suffix != ".parquet":
        fail(f"{file} could replace a file of the store. Write it to another folder.")
    with reporting():
        if layout == "anserini":
            anserini.export(records := open_store(store), file)
        else:
            with needing("parquet"):
                from vllm_logits.store import parquet
            parquet.export(records := open_store(store), file, layout, top_k)
    say(f"Wrote {len(records):,} records to {file}")


def _for_speculators(store: Path, folder: Path) -> None:
    with reporting():
        with needing("speculators"):
            from vllm_logits.store import speculators
        layers, left_out = speculators.export(records := open_store(store), folder)
    if left_out:
        why = "have no token to learn from, such as a turn of the assistant"
        say(f"Left out {len(left_out):,} records that {why}. The first is {left_out[0]!r}.")
    say(f"Wrote {len(records) - len(left_out):,} records to {folder}")
    say(f"Train with --data-path {folder} --target-layer-ids {' '.join(map(str, layers))}")
