"""Reads a `datasets.Dataset` or a sequence of records, and never changes it.

`datasets` is not a dependency of ours, so its objects are recognised by their attributes.
"""

import datetime
import decimal
import hashlib
import json
import numbers
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from vllm_logits.dump.readers import arrow, items
from vllm_logits.dump.readers.items import BadRecord, InputError, Item, Reading

# This stands for a value that is not copied. Its repr could hold an address, which would give the
# same data another checksum in the next run.
_NOT_READ = "<not read>"


class MemoryCorpus:
    """Data in memory. Its `size` and its items' offsets count records."""

    def __init__(self, data: Any, reading: Reading) -> None:
        flags: dict[str, Any] = {"format": reading.kind, "encoding": reading.encoding}
        flags |= {"split": reading.splits, "exclude": reading.excluded}
        self._read, self.size = _reader(data, reading), len(data)
        self.left_out: dict[str, str] = {}
        for flag in filter(flags.get, flags):
            raise InputError(f"--{flag} is only for files, and the data is in memory. Omit it.")
        if not self.size:
            raise InputError("The data is empty. Give at least one record.")

    def describe(self) -> list[dict[str, Any]]:
        """Returns the size and SHA-256 that the records would have as a JSON Lines file.

        A dataset's own fingerprint would not do, since equal data can have different ones.
        """
        checksum, size = hashlib.sha256(), 0
        for record in self._read():
            # Arrow has types that JSON lacks, such as bytes and dates. Their repr is stable.
            checksum.update(line := f"{json.dumps(record.value, default=repr)}\n".encode())
            size += len(line)
        return [{"name": items.IN_MEMORY, "bytes": size, "sha256": checksum.hexdigest()}]

    def __iter__(self) -> Iterator[Item]:
        for index, item in enumerate(self._read()):
            item.file, item.line, item.offset = items.IN_MEMORY, index, index + 1
            yield item


def _reader(data: Any, reading: Reading) -> Callable[[], Iterator[Item]]:
    """Returns a function that reads `data` from its start, or refuses it with the fix."""
    is_dataset = hasattr(data, "with_format")
    if isinstance(data, Mapping):
        cause = "one dict. Give [data] for one record, or Dataset.from_dict(data) for columns"
        cause = 'a dict of splits. Give one of them, as in data["train"]' if is_dataset else cause
    elif is_dataset and isinstance(data, Sized):
        return _dataset_reader(data, reading)
    elif hasattr(data, "columns") and hasattr(data, "shape"):
        cause = "a table. Give its rows, as in data.to_dict('records'), or a datasets.Dataset"
    elif isinstance(data, Sequence | np.ndarray | torch.Tensor) and not isinstance(data, bytes):
        return lambda: (_record(index, each, reading) for index, each in enumerate(data))
    else:
        cause = (
            "not paths, a datasets.Dataset or a sequence of records. For resuming, they must be "
            "the same records in the same order each time. Give list(data), or a file"
        )
    raise InputError(f"The data ({type(data).__name__}) is {cause}.")


def _dataset_reader(dataset: Any, reading: Reading) -> Callable[[], Iterator[Item]]:
    if dataset.format["type"] == "custom":
        raise InputError(
            "The dataset has a transform, which may give other records each time it is read. Apply "
            "it once with dataset.with_format(None).map(transform, batched=True), or drop it with "
            "dataset.with_format(None)."
        )
    try:
        names = arrow.needed_columns(dataset.column_names, reading)
    except items.ParseError as error:
        raise InputError(f"The dataset cannot be read: {error.args[1]}.") from None
    # Both calls return a new dataset, which shares the table and keeps the order of its rows.
    selected = dataset.with_format("arrow").select_columns(names)
    return lambda: arrow.records(selected.iter(arrow.BATCH_ROWS), reading)


def _record(index: int, given: Any, reading: Reading) -> Item:
    """Returns a copy of a sequence's entry, as a line of JSON Lines would give it."""
    try:
        if isinstance(given, Mapping):
            fields = {str(name): _field(str(name), x, reading) for name, x in given.items()}
            return Item(index, fields)
        value = _plain("it", given)
    except BadRecord as error:
        return Item(index, _NOT_READ, str(error))
    if isinstance(value, str):
        return Item(index, value)
    if isinstance(value, list) and value and type(value[0]) in (dict, int):
        return Item(index, {"messages" if isinstance(value[0], dict) else "input_ids": value})
    problem = f"{reprlib.repr(value)} is not a text, a dict, or a list of messages or token ids"
    return Item(index, value, problem)


def _field(name: str, value: Any, reading: Reading) -> Any:
    """Copies a field. One that is not needed may be anything, such as a large tensor."""
    if isinstance(value, str | numbers.Real | None) or reading.needs(name):
        return _plain(f"its {name}", value)
    return _NOT_READ


def _plain(subject: str, value: Any) -> Any:
    """Returns a copy that has only JSON's types. `subject` names the value in an error."""
    if type(value) is str:
        return value
    try:
        return json.loads(json.dumps(value, default=_convert))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRecord(f"{subject} cannot be written as JSON ({error})") from None


def _convert(value: Any) -> Any:
    # `tolist` would give numpy's times in nanoseconds as bare integers.
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":
        times: Any = value
        if times.dtype.kind == "m":
            raise TypeError("JSON has no timedelta64")
        return np.where(np.isnat(times), np.array(None), np.datetime_as_string(times)).tolist()
    if hasattr(value, "tolist"):  # numpy's arrays and scalars have this, and so do tensors.
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return items.as_json_types(value)
    if isinstance(value, Mapping | range):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"JSON has no {type(value).__name__}")
