"""What is known of each row: all of its logits, or its highest few and their normaliser."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import torch

from vllm_logits.checks import check_temperature, refuse
from vllm_logits.logits import Logits

Source = torch.Tensor | Logits
Ids = torch.Tensor | Sequence[int]


@dataclass(frozen=True)
class Known:
    """`values` are dense, or else the logits of `ids`, highest first."""

    values: torch.Tensor
    vocab_size: int
    ids: torch.Tensor | None = None
    result: Logits | None = None

    @classmethod
    def of(cls, source: Source) -> "Known":
        if not isinstance(source, Logits):
            vocab_size = shape_of(source)[-1]
            return cls(widened(source), vocab_size)
        if source.dense is not None:
            return cls(widened(source.dense), source.vocab_size, None, source)
        if source.top_ids is None or source.top_logits is None:
            other = "rebuild hidden states with Head"
            if source.gathered is not None:
                other = "pass its `gathered` tensor, for a distribution over those ids alone"
            raise ValueError(
                f"{source!r} has no logits to transform. Ask for dense or top_k, or {other}."
            )
        return cls(widened(source.top_logits), source.vocab_size, source.top_ids.long(), source)

    def complete_rows(self) -> torch.Tensor:
        """Where nothing is left out but tokens of no probability, as after a sampler's top-p."""
        return self.values[..., -1].isneginf() | (self.values.shape[-1] == self.vocab_size)

    def require(self, exact_rows: torch.Tensor | bool, task: str) -> None:
        """Refuses unless each row is complete, or is one for which the caller needs no more."""
        if self.ids is None:
            return
        if short := int((~(self.complete_rows() | exact_rows)).sum()):
            raise ValueError(
                f"{task} reaches beyond the top {self.values.shape[-1]} logits in {short} of "
                f"{len(self.values)} rows, so it would not be exact. Ask for a larger top_k, for "
                "dense, or for hidden."
            )

    def logprobs(self, temperature: float) -> torch.Tensor:
        """Under the softmax of the whole vocabulary. A row that is all -inf stays so."""
        scaled = self.values / check_temperature("temperature", temperature)
        if self.ids is None or self.complete_rows().all():
            return normalised(scaled)
        assert self.result is not None
        # Logits that were rounded up to 16 bits may add up to more than the logsumexp.
        total = torch.maximum(normaliser(self.result, temperature), scaled.logsumexp(-1))
        return scaled - total[:, None]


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


def normaliser(result: Logits, temperature: float) -> torch.Tensor:
    if result.logsumexp is None:
        raise ValueError(f"{result!r} has no statistics. Rebuild hidden states with Head.view.")
    if temperature != result.temperature:
        raise ValueError(
            f"This result's logsumexp is for temperature {result.temperature:g}, and it lacks the "
            f"logits to find that for {temperature:g}. Pass temperature={result.temperature:g}, or "
            f"ask for a view with temperature {temperature:g} or with dense."
        )
    return result.logsumexp


def widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def normalised(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).masked_fill(logits.isneginf(), -math.inf)


def expectation(logprobs: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A token of no probability adds nothing, even where its value is infinite."""
    return (logprobs.exp() * values.masked_fill(logprobs.isneginf(), 0)).sum(-1)


def id_mask(ids: Ids, vocab_size: int, device: torch.device, name: str) -> torch.Tensor:
    """`[V]`, true at the given ids."""
    index = ids if isinstance(ids, torch.Tensor) else torch.tensor(list(ids))
    if index.numel() and (index.is_floating_point() or index.dtype == torch.bool):
        refuse(name, "token ids", ids)
    if len(outside := index[(index < 0) | (index >= vocab_size)]):
        refuse(name, f"token ids from 0 to {vocab_size - 1}", int(outside[0]))
    chosen = torch.zeros(vocab_size, dtype=torch.bool, device=device)
    return chosen.index_fill_(0, index.flatten().to(device, torch.int64), True)


def solve_temperature(
    is_too_cold: Callable[[torch.Tensor], torch.Tensor], like: torch.Tensor
) -> torch.Tensor:
    """Bisects between 1e-6 and 1e6, for each entry of `like` at once."""
    log_temperature, step = torch.zeros_like(like), math.log(1e6)
    for _ in range(26 if like.dtype == torch.float32 else 48):
        step /= 2
        log_temperature += torch.where(is_too_cold(log_temperature.exp()), step, -step)
    return log_temperature.exp()
