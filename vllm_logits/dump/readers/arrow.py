"""Reads Parquet files, and Arrow's files and streams, such as those that `datasets` saves."""

from collections.abc import Iterable, Iterator
from typing import Any

from vllm_logits.dump.readers import items
from vllm_logits.dump.readers.items import Item, ParseError, Reading

BATCH_ROWS = 64


def read_parquet(content: Any, reading: Reading) -> Iterator[Item]:
    file = _pyarrow().parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
    names = needed_columns(file.schema_arrow.names, reading)
    return records(file.iter_batches(BATCH_ROWS, columns=names), reading, file.metadata.num_rows)


def read_ipc(content: Any, reading: Reading) -> Iterator[Item]:
    if content.peek(6).startswith(b"ARROW1"):  # This tells Arrow's files from its streams.
        source = _pyarrow().ipc.open_file(content)
        batches = map(source.get_batch, range(source.num_record_batches))
    else:
        batches = source = _pyarrow().ipc.open_stream(content)
    names = needed_columns(source.schema.names, reading)
    return records((batch.select(names) for batch in batches), reading)


def needed_columns(names: list[str], reading: Reading) -> list[str]:
    if not any(items.normal_name(name) in reading.columns for name in names):
        expected = " or ".join(reading.columns)
        raise ParseError(1, f"it has the columns {names}, but no {expected}. Give --column")
    return list(filter(reading.needs, names))


def records(batches: Iterable[Any], reading: Reading, count: int | None = None) -> Iterator[Item]:
    """Yields the rows of Arrow batches, numbered from 1. `count` is their total, if it is known."""
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        nulls = _NullRemover(row.get("tools") or row.get("functions"))
        fields = {name: nulls.remove(x) if reading.uses(name) else x for name, x in row.items()}
        problem, warnings = None, {}
        if nulls.unclear and reading.drops_nulls:
            warnings["Null arguments of tool calls were left out"] = repr(nulls.unclear[0])
        elif nulls.unclear:
            problem = (
                f"the argument {nulls.unclear[0]!r} of a tool call is null, which in this format "
                "may mean that the call lacks it. Store the arguments as JSON text, or leave such "
                "nulls out with --allow-dropped"
            )
        yield Item(number, fields, problem, warnings, count and number / count)


def _pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ParseError(1, "it needs pyarrow. Install it: pip install '.[parquet]'") from None
    return pyarrow


class _NullRemover:
    """Removes the nulls inside one row's objects, which a chat template would print.

    Arrow gives each object in a column the keys of all the others, as nulls. Among a tool call's
    arguments, only the tool's schema can tell those from a real null.
    """

    def __init__(self, tools: Any) -> None:
        self._tools = tools
        self.unclear: list[str] = []  # The removed arguments that may have been real nulls.

    def remove(self, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return list(map(self.remove, value))
        if not isinstance(value, dict):
            return value
        kept = {key: self.remove(each) for key, each in value.items() if each is not None}
        if isinstance(value.get("arguments"), dict):
            kept["arguments"] = self._arguments(value["arguments"], self._schema(value.get("name")))
        return kept

    def _arguments(self, value: Any, schema: Any) -> Any:
        schema = schema if isinstance(schema, dict) else {}
        if isinstance(value, list):
            return [self._arguments(each, schema.get("items")) for each in value]
        if not isinstance(value, dict):
            return value
        declared, kept = schema.get("properties"), {}
        for name, each in value.items():
            if each is not None or name in (schema.get("required") or ()):
                kept[name] = self._arguments(each, (declared or {}).get(name))
            elif declared is None or declared.get(name) is not None:
                self.unclear.append(name)
        return kept

    def _schema(self, name: Any) -> Any:
        for tool in _objects(self._tools):
            function = tool.get("function") or tool
            if isinstance(function, dict) and function.get("name") == name:
                return {"properties": {}} | next(_objects(function.get("parameters")), {})
        return None


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Yields an object, or the objects in a list. Any of them may be JSON text."""
    if isinstance(value := items.parse_if_json(value), dict):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _objects(each)
