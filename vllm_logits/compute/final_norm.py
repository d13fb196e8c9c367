"""The norm between a model's last block and its LM head. A lens applies it to any layer."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from vllm_logits import fingerprint


@dataclass(frozen=True, eq=False)
class FinalNorm:
    """An RMS norm, or with `is_centered` a layer norm, which subtracts the mean first.

    Attributes:
        weight, bias: `[H]`, in float32. A model without a bias has zeros.
        num_blocks: The number of blocks before the norm, which is the number of its own layer.
    """

    weight: torch.Tensor
    bias: torch.Tensor
    eps: float
    is_centered: bool
    num_blocks: int

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        """Normalises `[..., H]` states, in float32."""
        states = states.float()
        if self.is_centered:
            states = states - states.mean(-1, keepdim=True)
        scaled = states * (states.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return torch.addcmul(self.bias, scaled, self.weight)

    @property
    def id(self) -> str:
        """A fingerprint of the norm's values. Residuals carry it as `Logits.norm_id`."""
        total = fingerprint.checksum(torch.stack([self.weight, self.bias]), None)
        return fingerprint.digest([total % 2**64, self.eps, self.is_centered, self.num_blocks])

    def to(self, device: torch.device) -> "FinalNorm":
        return dataclasses.replace(self, weight=self.weight.to(device), bias=self.bias.to(device))

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"weight": self.weight.tolist(), "bias": self.bias.tolist()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "FinalNorm":
        weight, bias = (torch.tensor(fields[x], dtype=torch.float32) for x in ("weight", "bias"))
        return cls(weight, bias, fields["eps"], fields["is_centered"], fields["num_blocks"])

    def __repr__(self) -> str:
        return f"FinalNorm(id={self.id!r}, eps={self.eps:g}, is_centered={self.is_centered})"
