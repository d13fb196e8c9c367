"""One record of a store."""

from dataclasses import dataclass

import torch

from vllm_logits.logits import Logits
from vllm_logits.transforms.sparse import SparseVector


class StoreError(ValueError):
    """A store cannot be read, or continued."""


@dataclass(frozen=True)
class Record:
    """A store of sparse vectors keeps only `id` and `sparse`, and has no tokens and no rows."""

    id: str | int
    token_ids: torch.Tensor
    logits: Logits
    sparse: SparseVector | None = None
