"""The result: rows of logits and their statistics."""

import dataclasses
import operator
import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

NO_TARGET = -100
_FORMAT, _FORMAT_VERSION = "vllm-logits/logits", 1


@dataclass(kw_only=True, eq=False, repr=False)
class Logits:
    """R rows of logits over a vocabulary of V tokens. An array is `None` if not asked for.

    Attributes:
        start: The position of the first row, in the prompt or among the generated tokens.
        vocab_size: V.
        temperature: The temperature of `logsumexp` and `entropy`. Logits are never divided.
        dense: `[R, V]`, every logit.
        top_ids: `[R, K]` int32, highest logit first, and lower id first among equals.
        top_logits: `[R, K]`, the logits of `top_ids`.
        gathered: `[R, N]`, the logits of the ids asked for.
        target_ids: `[R]` int64, the token that followed; -100 where there is none.
        target_logits: `[R]` float32, its logit; NaN where there is none.
        target_ranks: `[R]` int32, how many logits are at least as high; 0 where there is none.
        logsumexp: `[R]` float32, of logits / temperature over the whole vocabulary.
        entropy: `[R]` float32, in nats, of softmax(logits / temperature).
    """

    start: int = 0
    vocab_size: int
    temperature: float = 1.0
    dense: torch.Tensor | None = None
    top_ids: torch.Tensor | None = None
    top_logits: torch.Tensor | None = None
    gathered: torch.Tensor | None = None
    target_ids: torch.Tensor | None = None
    target_logits: torch.Tensor | None = None
    target_ranks: torch.Tensor | None = None
    logsumexp: torch.Tensor | None = None
    entropy: torch.Tensor | None = None

    def __post_init__(self) -> None:
        rows = {name: tuple(array.shape[:1]) for name, array in self.arrays().items()}
        if len(set(rows.values())) > 1 or () in rows.values():
            raise ValueError(f"Every array needs the same number of rows, but they have {rows}.")

    def arrays(self) -> dict[str, torch.Tensor]:
        """The arrays that are present, by name."""
        return {name: array for name in ARRAY_NAMES if (array := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return next((array.shape[0] for array in self.arrays().values()), 0)

    def __repr__(self) -> str:
        shown = [f"rows={len(self)}", f"start={self.start}", f"vocab_size={self.vocab_size}"]
        if self.temperature != 1:
            shown.append(f"temperature={self.temperature:g}")
        for name, array in self.arrays().items():
            if array.ndim > 1:
                shown.append(f"{name}={dtype_name(array.dtype)}{list(array.shape)}")
        return f"Logits({', '.join(shown)})"

    def __getitem__(self, rows: int | slice) -> "Logits":
        """Consecutive rows, sharing memory with these. An integer gives a one-row result."""
        if not isinstance(rows, slice):
            if not -len(self) <= operator.index(rows) < len(self):
                raise IndexError(f"Row {rows} is outside these {len(self)} rows.")
            rows = slice(rows, rows + 1 or None)
        first, _, step = rows.indices(len(self))
        if step != 1:
            raise ValueError("Rows must stay consecutive. Index the arrays themselves instead.")
        return self._with({name: a[rows] for name, a in self.arrays().items()}, self.start + first)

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
        joined = {name: torch.cat([getattr(p, name) for p in pieces]) for name in first.arrays()}
        return first._with(joined, first.start)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. It appears whole or not at all."""
        metadata = {
            "format": _FORMAT,
            "format_version": str(_FORMAT_VERSION),
            "start": str(self.start),
            "vocab_size": str(self.vocab_size),
            "temperature": repr(float(self.temperature)),
        }
        arrays = {name: _compact(array).cpu() for name, array in self.arrays().items()}
        partial = Path(path).parent / f".{uuid.uuid4().hex}.partial"
        try:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would ignore the umask
            safetensors.torch.save_file(arrays, partial, metadata)
            partial.chmod(mode)
            partial.replace(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Logits":
        """Read a file that `save` wrote."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise ValueError("it was not written by Logits.save")
                if (version := int(metadata["format_version"])) > _FORMAT_VERSION:
                    raise ValueError(f"its format version is {version}; upgrade vllm-logits")
                return cls(
                    start=int(metadata["start"]),
                    vocab_size=int(metadata["vocab_size"]),
                    temperature=float(metadata["temperature"]),
                    # Copies, since a mapped array would change with the file.
                    **{name: file.get_tensor(name).clone() for name in file.offset_keys()},
                )
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise ValueError(f"Cannot load {path}: it is damaged ({error}).") from error
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {name: _compact(array) for name, array in self.arrays().items()}

    def _with(self, arrays: dict[str, Any], start: int) -> "Logits":
        return dataclasses.replace(self, start=start, **arrays)

    def _kind(self) -> object:
        columns = [(name, a.dtype, a.shape[1:]) for name, a in self.arrays().items()]
        return self.vocab_size, self.temperature, columns


ARRAY_NAMES = tuple(field.name for field in dataclasses.fields(Logits) if field.default is None)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _compact(array: torch.Tensor) -> torch.Tensor:
    """The array without the rest of the storage that it may be a slice of."""
    if array.is_contiguous() and array.untyped_storage().nbytes() == array.nbytes:
        return array
    return array.clone(memory_format=torch.contiguous_format)
