"""Reads Parquet files, and the Arrow files that `datasets` saves."""

from collections.abc import Iterable
from typing import IO, Any

from vllm_logits.dump.items import Parsed, Records, Unreadable, normal_name

KINDS = ("parquet", "arrow")
_BATCH_ROWS = 64


def read(content: IO[bytes], kind: str, columns: list[str], others: list[str]) -> Records:
    """A record's line is its row's number. Only `columns` and `others` are read."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise Unreadable(
            1, f"{kind.title()} needs pyarrow. Install the extra: pip install '.[parquet]'"
        ) from None

    def wanted(names: list[str]) -> list[str]:
        if not any(normal_name(name) in columns for name in names):
            raise Unreadable(
                1, f"it has the columns {names}, but no {' or '.join(columns)}. Give --column"
            )
        return [name for name in names if normal_name(name) in (*columns, *others)]

    batches: Iterable[Any]
    if kind == "parquet":
        file = pyarrow.parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(_BATCH_ROWS, columns=wanted(file.schema_arrow.names))
        count = file.metadata.num_rows
    else:
        names, count = wanted((stream := pyarrow.ipc.open_stream(content)).schema.names), None
        batches = (batch.select(names) for batch in stream)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        fields = {name: _without_nulls(value) for name, value in row.items()}
        yield Parsed(number, fields, share=count and number / count)


def _without_nulls(value: Any) -> Any:
    """A column gives each object the keys of all the others, as nulls, which a template prints."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return list(map(_without_nulls, value))
    return value
