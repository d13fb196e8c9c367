"""Reads a `datasets.Dataset`, a `DatasetDict` or a sequence of records, and never changes it.

`datasets` is not a dependency of ours, so its objects are recognised by their attributes.
"""

import hashlib
import json
import numbers
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from vllm_logits.dump.readers import arrow, items, splits
from vllm_logits.dump.readers.items import BadRecord, InputError, Item, Reading

# This stands for a value that is not copied. Its repr could hold an address, which would give the
# same data another checksum in the next run.
_NOT_READ = "<not read>"


class MemoryCorpus:
    """Data in memory. Its `size` and its items' offsets count records."""

    def __init__(self, data: Any, reading: Reading) -> None:
        flags = {"format": reading.kind, "encoding": reading.encoding, "exclude": reading.excluded}
        if flag := next(filter(flags.get, flags), None):
            raise InputError(
                f"--{flag} is only for files, and the data is in memory. Leave it out."
            )
        self.left_out: dict[str, str] = {}
        if isinstance(data, Mapping) and data and all(map(_is_from_datasets, data.values())):
            sources = self._choose_splits(data, reading.splits)
        elif reading.splits:
            raise InputError("--split is only for folders and for a DatasetDict. Leave it out.")
        else:
            sources = {items.IN_MEMORY: data}
        self._readers = {name: _reader(source, reading) for name, source in sources.items()}
        self.size = sum(map(len, sources.values()))
        if not self.size:
            raise InputError("The data is empty. Give at least one record.")

    def describe(self) -> list[dict[str, Any]]:
        """Returns the size and SHA-256 that the records would have as a JSON Lines file.

        A dataset's own fingerprint would not do, since equal data can have different ones.
        """
        described = []
        for name, read in self._readers.items():
            checksum, size = hashlib.sha256(), 0
            for record in read():
                # Arrow has types that JSON lacks, such as bytes and dates. Their repr is stable.
                checksum.update(line := f"{json.dumps(record.value, default=repr)}\n".encode())
                size += len(line)
            described.append({"name": name, "bytes": size, "sha256": checksum.hexdigest()})
        return described

    def __iter__(self) -> Iterator[Item]:
        offset = 0
        for name, read in self._readers.items():
            for index, item in enumerate(read()):
                offset += 1
                item.file, item.line, item.offset = name, index, offset
                yield item

    def _choose_splits(self, data: Mapping[Any, Any], wanted: Sequence[str]) -> dict[str, Any]:
        """Returns the wanted splits in the order of their names, as a saved folder gives them."""
        present = sorted({str(split).lower() for split in data})
        chosen, sources = splits.choose(present, wanted, is_certain=True), {}
        for split in sorted(data, key=str):
            if chosen is None or str(split).lower() in chosen:
                sources[f"{items.IN_MEMORY}/{split}"] = data[split]
            else:
                self.left_out[f"{items.IN_MEMORY}/{split}"] = splits.NOT_CHOSEN
        return sources


def _is_sequence(data: Any) -> bool:
    """Returns whether `data` is a list, an array, a torch dataset or the like, of records."""
    if isinstance(data, Mapping | Iterator | bytes) or _is_from_datasets(data) or _is_table(data):
        return False
    is_scalar = getattr(data, "ndim", None) == 0
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not is_scalar


def _entries(sequence: Any) -> Iterator[Any]:
    """Iterates over a sequence. A torch dataset has only `__getitem__`, which may never raise."""
    if isinstance(sequence, Iterable):
        return iter(sequence)
    return (sequence[index] for index in range(len(sequence)))


def _is_from_datasets(data: Any) -> bool:
    return hasattr(data, "with_format") and not isinstance(data, Mapping)


def _is_table(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "shape")


def _reader(data: Any, reading: Reading) -> Callable[[], Iterator[Item]]:
    """Returns a function that reads `data` from its start, or refuses it with the fix."""
    if _is_sequence(data):
        return lambda: (_record(index, each, reading) for index, each in enumerate(_entries(data)))
    if _is_from_datasets(data) and hasattr(data, "__len__"):
        return _dataset_reader(data, reading)
    if _is_table(data):
        cause = "a table. Give its rows, as in data.to_dict('records'), or a datasets.Dataset"
    elif isinstance(data, Mapping):
        cause = "one dict. Give [data] for one record, or Dataset.from_dict(data) for columns"
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        cause = (
            "not a sequence, and resuming must read the same records again in the same order. "
            "Give list(data), or write the records to a file"
        )
    else:
        cause = "not paths, a datasets.Dataset or a sequence of records. Give one of those"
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
    if hasattr(value, "tolist"):  # numpy's arrays and scalars have this, and so do tensors.
        return value.tolist()
    if isinstance(value, Mapping | range):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"JSON has no {type(value).__name__}")
