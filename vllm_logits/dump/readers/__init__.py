"""Reads the input of a dump as records: from files, a `datasets.Dataset` or a Python sequence.

`open_corpus` is the way in. `corpus.py` finds the files, `formats.py` opens each one and passes it
to its format's reader, and `in_memory.py` reads data that is not in files.

To add a file format, write a module with a function `read(stream, reading)` that yields a `Parsed`
for each record (`lines.py` is the smallest example), and add an entry to `formats.KINDS`.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from vllm_logits.dump.readers import corpus, in_memory, paths
from vllm_logits.dump.readers.items import InputError, Item, Reading

__all__ = ["Corpus", "open_corpus"]


class Corpus(Protocol):
    """The records of a dump's input, in an order that is the same each time they are read."""

    size: int  # The input's length in the unit of `Item.offset`: bytes of files, or records.
    left_out: dict[str, str]  # The files or splits that are not read, each with the reason.

    def describe(self) -> list[dict[str, Any]]:
        """Returns each input's `name`, `bytes` and `sha256`, which a resumed run compares."""

    def __iter__(self) -> Iterator[Item]: ...


def open_corpus(
    data: Any,
    reading: Reading,
    store: Path,
    kind: str | None = None,
    splits: Sequence[str] = (),
    excluded: Sequence[str] = (),
) -> Corpus:
    """Opens paths, a `datasets.Dataset` or `DatasetDict`, or a sequence of records.

    `store` is the output folder, which is never read as input. `kind`, `splits` and `excluded` are
    the values of --format, --split and --exclude.
    """
    if found := paths.paths_in(data):
        return corpus.FileCorpus(
            list(map(os.fsdecode, found)), kind, reading, store, splits, excluded
        )
    for_files = {"--format": kind, "--encoding": reading.encoding, "--exclude": excluded}
    for flag, value in for_files.items():
        if value:
            raise InputError(f"{flag} is only for files, and the data is in memory. Leave it out.")
    return in_memory.MemoryCorpus(data, reading, splits)
