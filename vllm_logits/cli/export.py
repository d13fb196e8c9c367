"""`vllm-logits export`: converts a store into a file that other tools read."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from vllm_logits.cli.terminal import check_writable, fail, needing, reporting, say
from vllm_logits.store import anserini, axolotl, open_store

Layout = Literal["records", "axolotl", "anserini", "anserini-queries", "speculators"]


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
    if layout == "anserini" and file.suffix in (".parquet", ".tsv"):
        fail(
            "--layout anserini writes documents as JSON Lines. Give a name that ends in .jsonl, or "
            "for queries --layout anserini-queries."
        )
    if layout == "anserini-queries" and file.suffix in (".parquet", ".jsonl", ".json"):
        fail("--layout anserini-queries writes a TSV file. Give a name that ends in .tsv.")
    if layout == "speculators":
        return _for_speculators(store, file)
    if file.resolve().parent == store.resolve() and file.suffix != ".parquet":
        fail(f"{file} could replace a file of the store. Write it to another folder.")
    with reporting():
        records = open_store(store)
        if layout == "anserini":
            anserini.export_documents(records, file)
        elif layout == "anserini-queries":
            anserini.export_queries(records, file)
        else:
            with needing("parquet"):
                from vllm_logits.store import parquet
            parquet.export(records, file, layout, top_k)
        if layout == "axolotl":
            print(axolotl.configuration(records, file), end="")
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
