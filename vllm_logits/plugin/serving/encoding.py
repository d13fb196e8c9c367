"""Encodes rows for one chunk of a stream."""

import asyncio
from typing import Any

from vllm_logits.logits import Logits
from vllm_logits.outputs import GENERATED
from vllm_logits.protocol import wire

_MAX_BYTES_ON_EVENT_LOOP = 1 << 16


async def encode_chunk(chunk: dict[str, Any], encoding: str) -> bytes:
    """Returns the chunk as JSON. Large rows are encoded on a thread, to free the event loop."""
    values = (x for holder in (chunk, *chunk.get("choices", ())) for x in holder.values())
    is_large = sum(size_of(x) for x in values if isinstance(x, Logits)) > _MAX_BYTES_ON_EVENT_LOOP
    pieces = wire.encode_json(chunk, encoding)  # This generator does its work inside `join`.
    return await asyncio.to_thread(b"".join, pieces) if is_large else b"".join(pieces)


def size_of(rows: Logits) -> int:
    return sum(array.nbytes for array in rows.arrays().values())


def generated_fields(completion: Any) -> dict[str, Any]:
    """Returns the rows that a `CompletionOutput` has, by the name of their field in a reply."""
    fields = {name: getattr(completion, name) for name in GENERATED.values()}
    return {field: rows for field, rows in fields.items() if rows is not None}
