"""A dataset of logits on disk. docs/store.md specifies the format.

`dataset` reads a store, through `manifest` and `shard`. The other modules export or compare it.
"""

from vllm_logits.store.dataset import Store, open_store
from vllm_logits.store.record import Record, StoreError

__all__ = ["Record", "Store", "StoreError", "open_store"]
