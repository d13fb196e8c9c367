"""The result: rows of logits and their statistics."""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from vllm_logits.files import FilePath, Format, compact

NO_TARGET = -100
HEAD_ID_TAG = "_vllm_logits_head_id"
_FORMAT = Format("vllm-logits/logits", 1, "Logits.save")


@dataclass(kw_only=True, eq=False, repr=False)
class Logits:
    """R rows of logits over a vocabulary of V tokens. An array is `None` if not asked for.

    Attributes:
        start: The position of the first row, in the prompt or among the generated tokens.
        vocab_size: V.
        temperature: That of `logsumexp`, `entropy` and `sample_ids`. Logits are never divided.
        head_id: With `hidden`, the `Head.id` of the head that these states belong to.
        dense: `[R, V]`, every logit.
        top_ids: `[R, K]` int32, highest logit first, and lower id first among equals.
        top_logits: `[R, K]`, the logits of `top_ids`.
        gathered: `[R, N]`, the logits of the ids asked for.
        sample_ids: `[R, N]` int32, draws with replacement from softmax(logits / temperature).
        pooled: `[V]`, each token's highest logit over the rows. A part of the rows has none.
        hidden: `[R, H]`, the head's input.
        target_ids: `[R]` int64, the token that followed; -100 where there is none.
        target_logits: `[R]` float32, its logit; NaN where there is none.
        target_ranks: `[R]` int32, how many logits are at least as high; 0 where there is none.
        logsumexp: `[R]` float32, of logits / temperature over the whole vocabulary.
        entropy: `[R]` float32, in nats, of softmax(logits / temperature).
    """

    start: int = 0
    vocab_size: int
    temperature: float = 1.0
    head_id: str | None = None
    dense: torch.Tensor | None = None
    top_ids: torch.Tensor | None = None
    top_logits: torch.Tensor | None = None
    gathered: torch.Tensor | None = None
    sample_ids: torch.Tensor | None = None
    pooled: torch.Tensor | None = None
    hidden: torch.Tensor | None = None
    target_ids: torch.Tensor | None = None
    target_logits: torch.Tensor | None = None
    target_ranks: torch.Tensor | None = None
    logsumexp: torch.Tensor | None = None
    entropy: torch.Tensor | None = None

    def __post_init__(self) -> None:
        rows = {name: tuple(array.shape[:1]) for name, array in self._by_row().items()}
        if len(set(rows.values())) > 1 or () in rows.values():
            raise ValueError(f"Every array needs the same number of rows, but they have {rows}.")
        if self.hidden is not None and self.head_id is not None:
            # So that a `Head` can tell another model's states even from `result.hidden` alone.
            setattr(self.hidden, HEAD_ID_TAG, self.head_id)

    def arrays(self) -> dict[str, torch.Tensor]:
        """The arrays that are present, by name."""
        return {name: array for name in ARRAY_NAMES if (array := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return next((array.shape[0] for array in self._by_row().values()), 0)

    def __repr__(self) -> str:
        shown = [f"rows={len(self)}", f"start={self.start}", f"vocab_size={self.vocab_size}"]
        if self.temperature != 1:
            shown.append(f"temperature={self.temperature:g}")
        for name, array in self.arrays().items():
            if array.ndim > 1 or name == "pooled":
                shown.append(f"{name}={dtype_name(array.dtype)}{list(array.shape)}")
        return f"Logits({', '.join(shown)})"

    def __getitem__(self, rows: int | slice) -> "Logits":
        """Consecutive rows, sharing memory with these. An integer gives a one-row result."""
        if not isinstance(rows, slice):
            if not -len(self) <= operator.index(rows) < len(self):
                raise IndexError(f"Row {rows} is outside these {len(self)} rows.")
            rows = slice(rows, rows + 1 or None)
        first, stop, step = rows.indices(len(self))
        if step != 1:
            raise ValueError("Rows must stay consecutive. Index the arrays themselves instead.")
        arrays: dict[str, Any] = {name: array[rows] for name, array in self._by_row().items()}
        if self.pooled is not None and stop - first < len(self):
            arrays["pooled"] = torch.full_like(self.pooled, -torch.inf) if stop <= first else None
        return self._with(arrays, self.start + first)

    @staticmethod
    def concat(pieces: Iterable["Logits"]) -> "Logits":
        """Join pieces of the same view, such as those of a stream, in the order given."""
        pieces = list(pieces)
        if not pieces:
            raise ValueError("Logits.concat needs at least one piece.")
        pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
        first = pieces[0]
        for index, piece in enumerate(pieces):
            if piece._kind() != first._kind():
                raise ValueError(
                    f"Pieces of different views cannot be joined: piece {index} is {piece!r}, "
                    f"but the first is {first!r}."
                )
        joined = {name: torch.cat([getattr(p, name) for p in pieces]) for name in first._by_row()}
        if first.pooled is not None:
            joined["pooled"] = functools.reduce(
                torch.maximum, (p.arrays()["pooled"] for p in pieces)
            )
        return first._with(joined, first.start)

    def to(self, device: torch.device | str) -> "Logits":
        """The same rows, on another device."""
        return self._with({name: a.to(device) for name, a in self.arrays().items()}, self.start)

    def save(self, path: FilePath) -> None:
        """Write one safetensors file. It appears whole or not at all."""
        metadata = {name: str(value) for name, value in self.description().items()}
        _FORMAT.save(path, self.arrays(), metadata)

    @classmethod
    def load(cls, path: FilePath) -> "Logits":
        """Read a file that `save` wrote."""
        with _FORMAT.loading(path) as (arrays, metadata):
            return described(metadata, arrays)

    def description(self) -> dict[str, Any]:
        """All but the arrays."""
        facts = {
            "start": self.start,
            "vocab_size": self.vocab_size,
            "temperature": self.temperature,
        }
        return facts if self.head_id is None else facts | {"head_id": self.head_id}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {name: compact(array) for name, array in self.arrays().items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def _by_row(self) -> dict[str, torch.Tensor]:
        return {name: array for name, array in self.arrays().items() if name != "pooled"}

    def _with(self, arrays: dict[str, Any], start: int) -> "Logits":
        return dataclasses.replace(self, start=start, **arrays)

    def _kind(self) -> object:
        columns = [(name, a.dtype, a.shape[1:]) for name, a in self.arrays().items()]
        return self.vocab_size, self.temperature, self.head_id, columns


ARRAY_NAMES = tuple(
    field.name for field in dataclasses.fields(Logits) if field.type == torch.Tensor | None
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def described(description: dict[str, Any], arrays: dict[str, Any]) -> Logits:
    """The inverse of `Logits.description` and `Logits.arrays`. The numbers may be text."""
    return Logits(
        start=int(description["start"]),
        vocab_size=int(description["vocab_size"]),
        temperature=float(description["temperature"]),
        head_id=description.get("head_id"),
        **arrays,
    )
