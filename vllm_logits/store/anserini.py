"""Exports a store of sparse vectors for Anserini: as documents, or as queries.

A term is a token id, since a token's text may hold spaces or a partial character.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from vllm_logits import files
from vllm_logits.store.dataset import Store
from vllm_logits.store.record import StoreError

_SCALE = 100  # Anserini's impact index takes integer weights.
_OTHER_IDS = "Correct the ids and dump again, or choose others with --id-column."


def export_documents(store: Store, path: Path) -> None:
    """Writes JSON Lines, for a `JsonVectorCollection`."""
    with files.replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        for name, vector in _vectors(store):
            line = {"id": name, "contents": "", "vector": vector, "format_version": 1}
            file.write(json.dumps(line) + "\n")


def export_queries(store: Store, path: Path) -> None:
    """Writes topics for the `TsvString` reader, which ignores the third column.

    Anserini weighs a query's term by how often it occurs, so each is repeated that often.
    """
    with files.replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        for name, vector in _vectors(store):
            terms = " ".join(" ".join([term] * weight) for term, weight in vector.items())
            file.write(f"{name}\t{terms}\tformat_version=1\n")


def _vectors(store: Store) -> Iterator[tuple[str, dict[str, int]]]:
    """Yields ids and weights. It refuses ids that Anserini accepts, but that break a run file."""
    if not store.manifest["settings"].get("sparse"):
        raise StoreError(f"{store.path} has no sparse vectors. Dump with --sparse N, such as 128.")
    seen = set[str]()
    for record in store:
        if (name := str(record.id)).split() != [name] or not name.isprintable():
            problem = "is empty, or has a space or a control character"
            raise StoreError(
                f"The id {name!r} {problem}, which a run file cannot hold. {_OTHER_IDS}"
            )
        if name in seen:
            raise StoreError(
                f"Two records have the id {name!r}, and would be confused. {_OTHER_IDS}"
            )
        seen.add(name)
        assert record.sparse is not None
        impacts = (record.sparse.weights * _SCALE).round().int().tolist()
        pairs = zip(record.sparse.ids.tolist(), impacts, strict=True)
        yield name, {str(token_id): impact for token_id, impact in pairs if impact}
