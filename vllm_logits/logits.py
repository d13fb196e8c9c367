"""`Logits`, the result of a request: rows of logits, and their statistics."""

import dataclasses
import functools
import json
import operator
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from vllm_logits import display
from vllm_logits.arrays import AGGREGATES, ARRAYS, PER_ROW, merge_aggregates
from vllm_logits.checks import refuse
from vllm_logits.files import FilePath, Format, compact
from vllm_logits.vocabulary import Vocabulary

if TYPE_CHECKING:
    import pandas

NO_TARGET = -100
HEAD_ID_TAG = "_vllm_logits_head_id"
_TOP_K_TAG = "_vllm_logits_top_k"
_FORMAT = Format("vllm-logits/logits", 4, "Logits.save")
STORED_NAMES = (*ARRAYS, "positions")
_PER_ROW_FIELDS = operator.attrgetter(*PER_ROW)

# An array is None if it was not requested. The type has Any in place of None, so that a type
# checker does not make callers test for None before they use an array that they requested.
Array = torch.Tensor | Any


@dataclass(kw_only=True, eq=False, repr=False)
class Logits:
    """R rows of logits over a vocabulary of V tokens. An array is `None` unless requested.

    Attributes:
        start: The position of the first row, in the prompt or among the generated tokens.
        vocab_size: V.
        temperature: It applies to probabilities, statistics and draws, but never to logits.
        head_id: With `hidden` or `residuals`, the `Head.id` of the head that they belong to.
        layers: With `residuals`, the L layers that they are from. None of the numbers is negative.
        norm_id: With `residuals`, a fingerprint of the model's final norm, which `Head` checks.
        lens: The layer that the logits are from, if they are not the model's real ones.
        dense: `[R, V]`, every logit.
        top_ids: `[R, K]` int32, highest logit first, and lower id first among equals.
        top_logits: `[R, K]`, the logits of `top_ids`.
        tail_logprobs: `[R]` float32, the log of the probability outside the top K, at
            `temperature`. Results of releases that did not compute it lack it.
        gathered: `[R, N]`, the logits of the ids asked for.
        sample_ids: `[R, N]` int32, draws with replacement from softmax(logits / temperature).
        pooled: `[V]`, each token's highest logit over the rows. Slicing drops it.
        hidden: `[R, H]`, the input of the LM head.
        residuals: `[R, L, H]`, the residual stream at each of `layers`.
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
    layers: list[int] | Any = None
    norm_id: str | None = None
    lens: int | None = None
    dense: Array = None
    top_ids: Array = None
    top_logits: Array = None
    tail_logprobs: Array = None
    gathered: Array = None
    sample_ids: Array = None
    pooled: Array = None
    hidden: Array = None
    residuals: Array = None
    target_ids: Array = None
    target_logits: Array = None
    target_ranks: Array = None
    logsumexp: Array = None
    entropy: Array = None
    # This is `positions - start`. It is None if the rows are consecutive.
    _offsets: torch.Tensor | None = None

    def __post_init__(self) -> None:
        arrays = _PER_ROW_FIELDS(self)
        counts = {array.shape[0] if array.ndim else None for array in arrays if array is not None}
        if len(counts) > 1 or None in counts:
            rows = {name: tuple(array.shape[:1]) for name, array in per_row_arrays(self).items()}
            raise ValueError(f"Every array needs the same number of rows, but they have {rows}.")
        # If `dataclasses.replace` changed the number of rows, they count up from `start` again.
        if self._offsets is not None and len(self._offsets) != len(self):
            self._offsets = None
        self._drop_stale_tail()
        if self.hidden is not None and self.head_id is not None:
            # The tag lets a `Head` refuse another model's states, even given only the tensor.
            setattr(self.hidden, HEAD_ID_TAG, self.head_id)

    @property
    def positions(self) -> torch.Tensor:
        """`[R]` int64, each row's position in the prompt or among the generated tokens."""
        device = next((array.device for array in self.arrays().values()), None)
        if self._offsets is None:
            return torch.arange(self.start, self.start + len(self), device=device)
        return self.start + self._offsets.to(device)

    @property
    def target_logprobs(self) -> Array:
        """`[R]` float32, each target's log-probability at `temperature`; NaN if there is none."""
        return self._logprobs(self.target_logits)

    @property
    def top_logprobs(self) -> Array:
        """`[R, K]` float32, the log-probabilities of `top_ids` at `temperature`."""
        return self._logprobs(self.top_logits)

    @property
    def gathered_logprobs(self) -> Array:
        """`[R, N]` float32, the log-probabilities of the gathered ids at `temperature`."""
        return self._logprobs(self.gathered)

    def arrays(self) -> dict[str, torch.Tensor]:
        """Returns the arrays that are present, by name, without properties such as `positions`."""
        self._drop_stale_tail()
        return {name: array for name in ARRAYS if (array := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return next((array.shape[0] for array in _PER_ROW_FIELDS(self) if array is not None), 0)

    def __repr__(self) -> str:
        shown = [f"rows={len(self)}", f"start={self.start}", f"vocab_size={self.vocab_size}"]
        if self.temperature != 1:
            shown.append(f"temperature={self.temperature:g}")
        shown += [
            f"{x}={value}" for x in ("layers", "lens") if (value := vars(self).get(x)) is not None
        ]
        for name, array in self.arrays().items():
            if array.ndim > 1 or name in AGGREGATES:
                shown.append(f"{name}={dtype_name(array.dtype)}{list(array.shape)}")
        return f"Logits({', '.join(shown)})"

    def __getitem__(
        self, rows: "int | slice | Sequence[int] | torch.Tensor | np.ndarray[Any, Any]"
    ) -> "Logits":
        """Returns some rows. An integer or a slice shares memory; a mask or a list copies."""
        if isinstance(rows, Sequence) or getattr(rows, "ndim", None):
            return self._take(_row_numbers(rows, len(self)))
        if not isinstance(rows, slice):
            if not -len(self) <= (number := operator.index(cast(int, rows))) < len(self):
                raise IndexError(f"Row {number} is outside these {len(self)} rows.")
            rows = slice(number, number + 1 or None)
        first, stop, step = rows.indices(len(self))
        if step != 1:
            raise ValueError("A slice's rows must be consecutive. For others, give a list of rows.")
        arrays: dict[str, Any] = {name: x[rows] for name, x in per_row_arrays(self).items()}
        arrays |= self._aggregates_of(max(0, stop - first))
        if self._offsets is None:
            return dataclasses.replace(self, start=self.start + first, **arrays)
        positions = self._host_positions()
        after = int(positions[first]) if first < len(self) else int(positions[-1]) + 1
        return dataclasses.replace(self, **position_fields(positions[rows], after), **arrays)

    @staticmethod
    def concat(pieces: Iterable["Logits"]) -> "Logits":
        """Joins pieces of the same view, such as those of a stream, in the order given."""
        pieces = list(pieces)
        if not pieces:
            raise ValueError("Logits.concat needs at least one piece.")
        pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
        if any("tail_logprobs" not in x.arrays() for x in pieces):  # Older files have none.
            pieces = [dataclasses.replace(piece, tail_logprobs=None) for piece in pieces]
        first = pieces[0]
        for index, piece in enumerate(pieces):
            if piece._signature() != first._signature():
                raise ValueError(
                    f"Pieces of different views cannot be joined: piece {index} is {piece!r}, "
                    f"but the first is {first!r}."
                )
        joined: dict[str, Any] = {
            name: torch.cat([getattr(p, name) for p in pieces]) for name in per_row_arrays(first)
        }
        joined.update(**functools.reduce(merge_aggregates, map(aggregates, pieces)))
        positions = torch.cat([piece._host_positions() for piece in pieces])
        return dataclasses.replace(first, **position_fields(positions, first.start), **joined)

    def to(
        self,
        device: torch.device | str | int | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Logits":
        """Returns the rows on another device, or in another dtype, which may also come first.

        A dtype casts logits, hidden states and residuals. Ids and statistics keep their own.
        """
        if isinstance(device, torch.Tensor):  # `Tensor.to` also accepts a tensor to match.
            device, dtype = device.device, device.dtype if device.is_floating_point() else None
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            refuse("dtype", "a floating-point dtype, such as torch.bfloat16", dtype)
        moved: dict[str, Any] = {
            name: array.to(device, None if ARRAYS[name].dtype else dtype)
            for name, array in self.arrays().items()
        }
        return dataclasses.replace(self, **moved)

    def to_pandas(self, tokenizer: Any = None) -> "pandas.DataFrame":
        """Returns a table of the target and the best, gathered and sampled tokens of each row.

        With a tokenizer, `token` and `top_tokens` give the text of the ids. A token that is only a
        part of a character is shown as its vocabulary entry.
        """
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_pandas needs pandas. Install it: pip install pandas.") from error

        def decoded(ids: torch.Tensor | None) -> Any:
            if ids is None or tokenizer is None:
                return None
            label = Vocabulary(tokenizer).label
            text = {i: label(i) for i in ids.unique().tolist() if 0 <= i < len(tokenizer)}.get
            return [list(map(text, x)) if ids.ndim == 2 else text(x) for x in ids.tolist()]

        columns = {
            "position": self.positions,
            "token_id": self.target_ids,
            "token": decoded(self.target_ids),
            "logprob": self.target_logprobs,
            "rank": self.target_ranks,
            "entropy": self.entropy,
            "top_ids": self.top_ids,
            "top_tokens": decoded(self.top_ids),
            "top_logprobs": self.top_logprobs,
            "gathered": self.gathered,
            "gathered_logprobs": self.gathered_logprobs,
            "sample_ids": self.sample_ids,
        }
        for name, column in columns.items():
            if isinstance(column, torch.Tensor):
                columns[name] = column.numpy(force=True) if column.ndim == 1 else column.tolist()
        return pandas.DataFrame({name: x for name, x in columns.items() if x is not None})

    def show(self, tokenizer: Any, by: str = "logprob") -> display.ColouredText:
        """Returns the targets as text, coloured by their "logprob", "entropy" or "rank".

        A notebook shows it with the best alternatives on hover, and a terminal can `print` it.
        """
        return display.ColouredText(
            display.with_gaps(display.predicted_tokens(self)), tokenizer, by
        )

    def save(self, path: FilePath) -> None:
        """Writes one safetensors file, atomically."""
        metadata = {name: str(value) for name, value in self.description().items()}
        arrays = stored_arrays(self)
        _FORMAT.save(path, arrays, metadata | {"format_version": version_for({*arrays, *metadata})})

    @classmethod
    def load(cls, path: FilePath) -> "Logits":
        """Reads a file that `save` wrote."""
        with _FORMAT.loading(path) as (arrays, metadata):
            return from_description(metadata, arrays)

    def description(self) -> dict[str, Any]:
        """Returns the fields that are not arrays, as files and replies hold them."""
        states = self.head_id, self.layers, self.norm_id, self.lens
        return describe(self.start, self.vocab_size, self.temperature, *states)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {name: compact(array) for name, array in self.arrays().items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def _drop_stale_tail(self) -> None:
        """If the top k was cut shorter, the tail is that of another k, and gives wrong losses."""
        if self.tail_logprobs is not None and self.top_ids is not None:
            top_k = self.top_ids.shape[1:]
            if vars(self.tail_logprobs).setdefault(_TOP_K_TAG, tuple(top_k)) != top_k:
                self.tail_logprobs = None

    def _take(self, numbers: torch.Tensor) -> "Logits":
        arrays = {name: x[numbers.to(x.device)] for name, x in per_row_arrays(self).items()}
        positions = position_fields(self._host_positions()[numbers], self.start)
        changes: dict[str, Any] = arrays | positions | self._aggregates_of(len(numbers.unique()))
        return dataclasses.replace(self, **changes)

    def _aggregates_of(self, count: int) -> dict[str, Any]:
        """Returns the aggregates of `count` of the rows. Those of a part are not known."""
        if count == len(self):
            return {}
        return {
            name: None if count else torch.full_like(array, AGGREGATES[name].identity)
            for name, array in aggregates(self).items()
        }

    def _host_positions(self) -> torch.Tensor:
        return self.start + (torch.arange(len(self)) if self._offsets is None else self._offsets)

    def _logprobs(self, logits: torch.Tensor | None) -> torch.Tensor | None:
        if logits is None or self.logsumexp is None:
            return None
        logsumexp = self.logsumexp if logits.ndim == 1 else self.logsumexp[:, None]
        # A logit that was rounded up to 16 bits may lie above the logsumexp.
        return (logits.float() / self.temperature - logsumexp).clamp(max=0).float()

    def _signature(self) -> object:
        columns = [(name, a.dtype, a.shape[1:]) for name, a in self.arrays().items()]
        return self.description() | {"start": None}, columns


def _row_numbers(given: Any, count: int) -> torch.Tensor:
    """Returns the rows that a mask or a list of row numbers chooses, counted from 0."""
    advice = "Rows are chosen by an integer, a slice, a list of integers or a mask"
    try:
        index = given.cpu() if torch.is_tensor(given) else torch.from_numpy(np.array(given))
    except (TypeError, ValueError, RuntimeError):
        raise IndexError(f"{advice}. For a column, index an array such as top_ids.") from None
    if isinstance(given, tuple) or index.ndim != 1 or (len(index) and index.is_floating_point()):
        raise IndexError(f"{advice}, of one dimension. For a column, index an array.")
    if index.dtype == torch.bool:
        if len(index) != count:
            raise IndexError(f"The mask has {len(index)} entries, but there are {count} rows.")
        return index.nonzero()[:, 0]
    index = index.long()
    if len(outside := index[(index < -count) | (index >= count)]):
        raise IndexError(f"Row {int(outside[0])} is outside these {count} rows.")
    return index.where(index >= 0, index + count)


def per_row_arrays(rows: Logits) -> dict[str, torch.Tensor]:
    """Returns the result's arrays that have a value for each row, by name."""
    rows._drop_stale_tail()
    return {name: array for name in PER_ROW if (array := getattr(rows, name)) is not None}


def aggregates(rows: Logits) -> dict[str, torch.Tensor]:
    """Returns the result's arrays that summarize all its rows, such as `pooled`, by name."""
    return {name: array for name in AGGREGATES if (array := getattr(rows, name)) is not None}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def position_fields(positions: torch.Tensor, start_if_empty: int) -> dict[str, Any]:
    """Returns the keyword arguments that give a `Logits` these `[R]` positions."""
    start = int(positions[0]) if len(positions) else start_if_empty
    is_consecutive = (positions.diff() == 1).all()
    return {"start": start, "_offsets": None if is_consecutive else positions - start}


def stored_arrays(rows: Logits) -> dict[str, torch.Tensor]:
    """Returns the arrays of a file or a reply, with `positions` unless `start` implies them."""
    return rows.arrays() | ({} if rows._offsets is None else {"positions": rows.positions})


def version_for(names: Container[str]) -> str:
    """Returns the oldest format version of a file or a reply that can hold these fields.

    Each version only adds fields, so older releases can still read what does not have those.
    """
    if "tail_logprobs" in names:
        return "4"
    return "3" if "layers" in names or "lens" in names else "2" if "positions" in names else "1"


def describe(
    start: int,
    vocab_size: int,
    temperature: float,
    head_id: str | None = None,
    layers: list[int] | None = None,
    norm_id: str | None = None,
    lens: int | None = None,
) -> dict[str, Any]:
    fields = {"start": start, "vocab_size": vocab_size, "temperature": temperature}
    if head_id is None and layers is None and lens is None:
        return fields
    of_states = {"head_id": head_id, "layers": layers, "norm_id": norm_id, "lens": lens}
    return fields | {name: value for name, value in of_states.items() if value is not None}


def from_description(description: dict[str, Any], arrays: dict[str, Any]) -> Logits:
    """Rebuilds a result from its `description` and `stored_arrays`. The numbers may be strings."""
    fields: dict[str, Any] = {"start": int(description["start"])} | arrays
    if "positions" in fields:
        fields |= position_fields(fields.pop("positions"), fields["start"])
    if (layers := description.get("layers")) is not None:
        fields["layers"] = list(json.loads(layers) if isinstance(layers, str) else layers)
    if (lens := description.get("lens")) is not None:
        fields["lens"] = int(lens)
    return Logits(
        vocab_size=int(description["vocab_size"]),
        temperature=float(description["temperature"]),
        head_id=description.get("head_id"),
        norm_id=description.get("norm_id"),
        **fields,
    )
