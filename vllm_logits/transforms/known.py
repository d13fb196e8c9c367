"""Reads a tensor, a dense result or a top-k result into the one form that transforms use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import torch

from vllm_logits.checks import check_temperature, refuse
from vllm_logits.logits import Logits
from vllm_logits.transforms.numerics import normalize, upcast

Source = torch.Tensor | Logits
Ids = torch.Tensor | Sequence[int]


@dataclass(frozen=True)
class KnownLogits:
    """`values` holds all `[..., V]` logits, or the `[R, K]` logits of `ids`, highest first."""

    values: torch.Tensor
    vocab_size: int
    ids: torch.Tensor | None = None
    result: Logits | None = None

    @classmethod
    def of(cls, source: Source) -> "KnownLogits":
        if not isinstance(source, Logits):
            vocab_size = shape_of(source)[-1]
            return cls(upcast(source), vocab_size)
        if source.dense is not None:
            return cls(upcast(source.dense), source.vocab_size, None, source)
        if source.top_ids is None or source.top_logits is None:
            other = "rebuild hidden states with Head"
            if source.gathered is not None:
                other = "pass its `gathered` tensor, for a distribution over those ids alone"
            raise ValueError(
                f"{source!r} has no logits to transform. Ask for dense or top_k, or {other}."
            )
        return cls(upcast(source.top_logits), source.vocab_size, source.top_ids.long(), source)

    @property
    def tail(self) -> torch.Tensor | None:
        """The `[R]` `tail_logprobs` of a top-k result, if it has them."""
        if self.ids is None or self.result is None:
            return None
        return self.result.arrays().get("tail_logprobs")

    def complete_rows(self) -> torch.Tensor:
        """Returns a mask of the top-k rows that omit only tokens of probability 0, or none."""
        complete = self.values[..., -1].isneginf() | (self.values.shape[-1] == self.vocab_size)
        return complete if self.tail is None else complete | self.tail.isneginf()

    def require(self, exact_rows: torch.Tensor | bool, task: str) -> None:
        """Refuses a top-k result if a row is neither complete nor marked in `exact_rows`."""
        if self.ids is not None and (short := int((~(self.complete_rows() | exact_rows)).sum())):
            raise ValueError(
                f"{task} reaches beyond the top {self.values.shape[-1]} logits in {short} of "
                f"{len(self.values)} rows, so it would not be exact. Ask for a larger top_k, for "
                "dense, or for hidden."
            )

    def logprobs(self, temperature: float) -> torch.Tensor:
        """Returns the log-probabilities of `values`, normalized over the whole vocabulary."""
        scaled = self.values / check_temperature("temperature", temperature)
        if self.ids is None or self.complete_rows().all():
            return normalize(scaled)
        assert self.result is not None
        # Logits that were rounded up to 16 bits may add up to more than the logsumexp.
        total = torch.maximum(row_logsumexp(self.result, temperature), scaled.logsumexp(-1))
        return scaled - total[:, None]

    def max_over_rows(self, values: torch.Tensor, floor: float) -> torch.Tensor:
        """Returns `[V]`, each token's highest entry among the rows' `values`, at least `floor`."""
        if self.ids is None:
            return values.reshape(-1, self.vocab_size).amax(0).clamp(min=floor)
        highest = values.new_full((self.vocab_size,), floor)
        return highest.scatter_reduce(0, self.ids.flatten(), values.flatten(), "amax")

    def id_mask(self, ids: Ids, name: str) -> torch.Tensor:
        """Returns a `[V]` mask that is true at these ids. `name` is the argument's, for errors."""
        index = ids if isinstance(ids, torch.Tensor) else torch.tensor(list(ids))
        if index.numel() and (index.is_floating_point() or index.dtype == torch.bool):
            refuse(name, "token ids", ids)
        if len(outside := index[(index < 0) | (index >= self.vocab_size)]):
            refuse(name, f"token ids from 0 to {self.vocab_size - 1}", int(outside[0]))
        chosen = self.values.new_zeros(self.vocab_size, dtype=torch.bool)
        return chosen.index_fill_(0, index.flatten().to(chosen.device, torch.int64), True)


def has_only_gathered(source: Source) -> TypeGuard[Logits]:
    if not isinstance(source, Logits):
        return False
    return source.gathered is not None and source.dense is None and source.top_ids is None


def shape_of(source: Source) -> list[int]:
    if isinstance(source, Logits):
        return [len(source), source.vocab_size]
    if not (isinstance(source, torch.Tensor) and source.is_floating_point() and source.ndim):
        refuse("logits", "a Logits, or a floating-point tensor of shape [..., V]", source)
    return list(source.shape)


def row_logsumexp(result: Logits, temperature: float) -> torch.Tensor:
    """Returns the `[R]` logsumexp that the engine computed, if that was at this temperature."""
    if result.logsumexp is None:
        raise ValueError(f"{result!r} has no statistics. Rebuild hidden states with Head.view.")
    if temperature != result.temperature:
        raise ValueError(
            f"This result's logsumexp is for temperature {result.temperature:g}, and it lacks the "
            f"logits to find that for {temperature:g}. Pass temperature={result.temperature:g}, or "
            f"ask for a view with temperature {temperature:g} or with dense."
        )
    return result.logsumexp
