"""Exports a store of sparse vectors as JSON Lines, for Anserini's JsonVectorCollection."""

import json
from pathlib import Path

from vllm_logits import files
from vllm_logits.store.dataset import Store
from vllm_logits.store.record import StoreError

_SCALE = 100  # Anserini's impact index takes integer weights.


def export(store: Store, path: Path) -> None:
    """Writes token ids as terms, since a token's text may hold spaces or a partial character."""
    if not store.manifest["settings"].get("sparse"):
        raise StoreError(f"{store.path} has no sparse vectors. Dump with --sparse N, such as 128.")
    with files.replacing(path) as partial, partial.open("w") as file:
        for record in store:
            assert record.sparse is not None
            impacts = (record.sparse.weights * _SCALE).round().int().tolist()
            pairs = zip(record.sparse.ids.tolist(), impacts, strict=True)
            vector = {str(token_id): impact for token_id, impact in pairs if impact}
            line = {"id": str(record.id), "contents": "", "vector": vector, "format_version": 1}
            file.write(json.dumps(line) + "\n")
