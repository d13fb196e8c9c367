"""One record of a store."""

from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_logits.logits import Logits
from vllm_logits.transforms.sparse import SparseVector


class StoreError(ValueError):
    """A store cannot be read or resumed."""


@dataclass(frozen=True)
class Record:
    """One input and its rows. In a store of sparse vectors, only `id` and `sparse` hold data.

    Attributes:
        loss_mask: In a store of prompts' layers, `[tokens]` bool: the tokens to learn from.
        fields: The input's fields that `--keep` names, as JSON's types.
    """

    id: str | int
    token_ids: torch.Tensor
    logits: Logits
    sparse: SparseVector | None = None
    loss_mask: torch.Tensor | None = None
    fields: dict[str, Any] = field(default_factory=dict)
