"""Reads the input of a dump as records: from files, a `datasets.Dataset` or a Python sequence.

`open_corpus` is the way in. `corpus.py` finds the files, `formats.py` opens each one and passes it
to its format's reader, and `in_memory.py` reads data that is not in files.

To add a file format, write a module with a function `read(stream, reading)` that yields an `Item`
for each record (`lines.py` is the smallest example), and add an entry to `formats.KINDS`.
"""

import os
from pathlib import Path
from typing import Any

from vllm_logits.dump.readers import paths
from vllm_logits.dump.readers.corpus import FileCorpus
from vllm_logits.dump.readers.in_memory import MemoryCorpus
from vllm_logits.dump.readers.items import Reading

# Each yields the same items in the same order whenever it is read. Its `left_out` maps each file
# that it does not read to the reason, and a resumed run compares what `describe` returns.
Corpus = FileCorpus | MemoryCorpus


def open_corpus(data: Any, reading: Reading, store: Path) -> Corpus:
    """Opens paths or data in memory. The output folder `store` is never read as input."""
    if found := paths.paths_in(data):
        return FileCorpus(list(map(os.fsdecode, found)), reading, store)
    return MemoryCorpus(data, reading)
