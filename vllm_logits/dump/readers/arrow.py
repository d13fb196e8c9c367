"""Reads Parquet files, and Arrow's files and streams, such as those that `datasets` saves."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from vllm_logits.dump.readers.items import Parsed, Reading, Records, Unreadable, normal_name

KINDS = ("parquet", "arrow")
_BATCH_ROWS = 64
_FILE_MAGIC = b"ARROW1"


def read(content: Any, kind: str, reading: Reading) -> Records:
    """A record's line is its row's number. Only the columns that `reading` names are read."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise Unreadable(
            1, f"{kind.title()} needs pyarrow. Install the extra: pip install '.[parquet]'"
        ) from None

    def wanted(names: list[str]) -> list[str]:
        if not any(normal_name(name) in reading.columns for name in names):
            expected = " or ".join(reading.columns)
            raise Unreadable(1, f"it has the columns {names}, but no {expected}. Give --column")
        return [name for name in names if normal_name(name) in (*reading.columns, *reading.others)]

    batches: Iterable[Any]
    if kind == "parquet":
        file = pyarrow.parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(_BATCH_ROWS, columns=wanted(file.schema_arrow.names))
        count = file.metadata.num_rows
    else:
        if content.peek(len(_FILE_MAGIC)).startswith(_FILE_MAGIC):
            source = pyarrow.ipc.open_file(content)
            whole = map(source.get_batch, range(source.num_record_batches))
        else:
            whole = source = pyarrow.ipc.open_stream(content)
        names, count = wanted(source.schema.names), None
        batches = (batch.select(names) for batch in whole)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        nulls = _Nulls(row)
        fields = {name: nulls.without(value) for name, value in row.items()}
        problem, warnings = None, {}
        if nulls.unclear and reading.drops_nulls:
            warnings["Null arguments of tool calls were left out"] = repr(nulls.unclear[0])
        elif nulls.unclear:
            problem = (
                f"the argument {nulls.unclear[0]!r} of a tool call is null, which in this format "
                "may mean that the call lacks it. Store the arguments as JSON text, or leave such "
                "nulls out with --allow-dropped"
            )
        yield Parsed(number, fields, problem, warnings, count and number / count)


class _Nulls:
    """Removes the nulls of one row, which a chat template would print.

    A column gives each object the keys of all the others, as nulls. Among a tool call's arguments,
    only the tool's schema can tell those from a real null.

    Attributes:
        unclear: The names of the removed arguments that may have been real.
    """

    def __init__(self, row: dict[str, Any]) -> None:
        self.unclear: list[str] = []
        self._tools = row.get("tools") or row.get("functions") or []

    def without(self, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return list(map(self.without, value))
        if not isinstance(value, dict):
            return value
        kept = {key: self.without(each) for key, each in value.items() if each is not None}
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
            if isinstance(function := tool.get("function") or tool, dict) and (
                function.get("name") == name
            ):
                return {"properties": {}} | next(_objects(function.get("parameters")), {})
        return None


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Yields the objects in a list, any of which may be JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            return
    if isinstance(value, dict):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _objects(each)
