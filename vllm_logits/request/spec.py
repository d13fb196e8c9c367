"""The `Spec` of an admitted request: its options, with its rows and seeds fixed.

The front end makes it, and the engine core and the workers read it from the sampling params.
"""

import functools
import hashlib
import secrets
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from vllm_logits.arrays import Wanted
from vllm_logits.checks import OptionError
from vllm_logits.request import columns
from vllm_logits.request.columns import HeadShape
from vllm_logits.request.options import View, gathered_ids

# The spec travels under this key of `extra_args`. Only admission in the front end writes it.
STAMP = "_vllm_logits"
_LONG_LIST_BYTES = 4 << 10

Positions = range | NDArray[np.int64]
# Rows go to a Python caller, a whole HTTP reply, or an HTTP stream, which starts during prefill.
Destination = Literal["python", "reply", "stream"]


class ViewSpec(msgspec.Struct, frozen=True, array_like=True):
    """A `View` that is bound to the rows of one request. The rows are numbered from 0.

    Attributes:
        gather_ids: The ids to gather, as int32 `[N]` or `[num_rows, N]`.
        has_ids_by_row: Whether they are `[num_rows, N]`.
        start: The position of row 0.
        positions: Each row's position, as int64 `[num_rows]`. It is empty if they are consecutive.
        next_ids: The targets of the last rows, which are all at the prompt's last position.
        layers, lens: As in the `View`, which `with_layers_of` must have numbered from 0.
    """

    wanted: Wanted
    temperature: float
    seed: int
    gather_ids: bytes
    has_ids_by_row: bool
    start: int
    num_rows: int
    positions: bytes
    next_ids: tuple[int, ...]
    layers: tuple[int, ...]
    lens: int | None

    @classmethod
    def of(cls, view: View, positions: Positions, vocab_size: int) -> "ViewSpec":
        """Binds a view to these positions. Refuses one that does not fit them or the vocabulary."""
        ids = gathered_ids(view)
        check_vocabulary(view.top_k or 0, ids.largest if ids else 0, vocab_size)
        check_id("next_ids", max(view.next_ids or [0]), vocab_size)
        check_lists_of_ids(view, len(positions))
        is_consecutive = isinstance(positions, range) or (np.diff(positions) == 1).all()
        return cls(
            wanted_by(view),
            view.temperature,
            seed=secrets.randbits(63) if view.sample and view.seed is None else view.seed or 0,
            gather_ids=ids.data if ids else b"",
            has_ids_by_row=ids is not None and len(ids.shape) == 2,
            start=int(positions[0]) if len(positions) else 0,
            num_rows=len(positions),
            positions=b"" if is_consecutive else np.asarray(positions, np.int64).tobytes(),
            next_ids=tuple(view.next_ids or ()),
            layers=tuple(view.layers or ()),
            lens=view.lens,
        )

    @property
    def has_states(self) -> bool:
        """Whether the result has hidden states or residuals, and so names the weights behind it."""
        return self.wanted.hidden or bool(self.layers)

    def positions_of(self, first: int, stop: int) -> NDArray[np.int64]:
        if self.positions:
            return np.frombuffer(self.positions, np.int64)[first:stop]
        return np.arange(self.start + first, self.start + stop)

    def rows_before(self, position: int) -> int:
        if self.positions:
            return int(np.frombuffer(self.positions, np.int64).searchsorted(position))
        return min(max(0, position - self.start), self.num_rows)


class Part(msgspec.Struct, frozen=True, array_like=True):
    """One result of a request: the rows of its prompt, of its output, or of its sampler.

    Attributes:
        source: "prompt", "output" or "processed".
        option: The key under `"logits"` that requested the part. Error messages name it.
    """

    source: str
    option: str
    view: ViewSpec
    head: HeadShape

    def with_view(self, **changes: Any) -> "Part":
        return replace(self, view=replace(self.view, **changes))


class Spec(msgspec.Struct, frozen=True, array_like=True, dict=True):
    """Describes all the logits that one sequence gets back.

    Attributes:
        parts: The parts by name. A generated one has a row for each token that `max_tokens` allows.
        mailbox: The address at which the request's front end receives large buffers of rows.
    """

    parts: dict[str, Part]
    prompt_len: int
    destination: Destination
    mailbox: str | None

    @functools.cached_property
    def first_prompt_position(self) -> int | None:
        starts = (part.view.start for part in self.parts.values() if part.source == "prompt")
        return min(starts, default=None)

    def for_choice(self, index: int) -> "Spec":
        """Returns the spec of a later choice (n > 1), which has its own seed and no prompt rows."""
        parts = {
            name: part.with_view(seed=derived_seed(part.view.seed, index))
            for name, part in self.parts.items()
            if part.source != "prompt"
        }
        return replace(self, parts=parts)

    def stamp(self, sampling_params: Any) -> None:
        """Stores the spec in a copy of `extra_args`, since other requests may share that dict."""
        sampling_params.extra_args = {**extra_args(sampling_params), STAMP: self}

    @staticmethod
    def read(sampling_params: Any) -> "Spec | None":
        stamp = extra_args(sampling_params).get(STAMP)
        return Spec.decode(*stamp) if isinstance(stamp, tuple) else stamp

    @functools.cached_property
    def encoded(self) -> tuple[bytes, dict[str, bytes]]:
        """The spec as MessagePack, and apart from that each part's long list of ids.

        Requests that share such a list hold one bytes object, which is then never copied.
        """
        lists = {
            name: part.view.gather_ids
            for name, part in self.parts.items()
            if len(part.view.gather_ids) >= _LONG_LIST_BYTES
        }
        return columns.encode(self._with_ids(dict.fromkeys(lists, b""))), lists

    @staticmethod
    def decode(encoded: bytes, lists: dict[str, bytes]) -> "Spec":
        return _DECODER.decode(encoded)._with_ids(lists)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain tuple, which a worker can load even if it lacks this package."""
        return tuple, (self.encoded,)

    def __deepcopy__(self, memo: Any) -> "Spec":
        return self

    def _with_ids(self, lists: dict[str, bytes]) -> "Spec":
        if not lists:
            return self
        changed = {name: self.parts[name].with_view(gather_ids=ids) for name, ids in lists.items()}
        return replace(self, parts=self.parts | changed)


_DECODER = columns.decoder(Spec)


def extra_args(params: Any) -> dict[str, Any]:
    """Returns the params' `extra_args`, or an empty dict. Pooling params have no such field."""
    return getattr(params, "extra_args", None) or {}


def wanted_by(view: View) -> Wanted:
    given = {name: x for name in Wanted._fields if (x := getattr(view, name)) is not None}
    if ids := gathered_ids(view):
        given["gather"] = ids.shape[-1]
    if view.layers is not None:
        given["layers"] = len(view.layers)
    return Wanted(**given)


def derived_seed(seed: int, index: int) -> int:
    """Returns the seed of a choice or a window. `seed + index` could be another request's seed."""
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8]) >> 1


def prompt_positions(view: View, prompt_len: int) -> Positions:
    """Returns the position of each of the view's rows, in a prompt of this length."""
    positions = _chosen_positions(view, prompt_len)
    if view.next_ids is None:
        return positions
    if not len(positions) or positions[-1] != prompt_len - 1:
        raise OptionError(
            "next_ids",
            f"follow the prompt's last position, {prompt_len - 1}, which spans leaves out. "
            "Include it, or leave out next_ids.",
        )
    repeats = len(view.next_ids) - 1
    return np.append(positions, [prompt_len - 1] * repeats) if repeats else positions


def _chosen_positions(view: View, prompt_len: int) -> Positions:
    if view.spans is not None:
        if (stop := view.spans[-1][1]) > prompt_len:
            raise OptionError(
                "spans",
                f"reaches {stop}, but the prompt has {prompt_len} tokens. "
                "A span [first, stop] holds the positions from first to stop - 1.",
            )
        firsts, stops = np.array(view.spans).T
        lengths = stops - firsts
        return np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)
    if view.start and view.start >= prompt_len:
        raise OptionError(
            "start",
            f"is {view.start}, but the prompt's positions end at {prompt_len - 1}. "
            "Lower it; -1 is the last position of any prompt.",
        )
    return range(prompt_len)[view.start :]


def check_lists_of_ids(view: View, num_rows: int) -> None:
    if (ids := gathered_ids(view)) and ids.shape[:-1] not in ((), (num_rows,)):
        raise OptionError(
            "gather",
            f"has {ids.shape[0]:,} lists of ids, but the view returns {num_rows:,} rows. "
            "Give a list for each row, or one list for all. A prompt's last position has a row "
            "too; a completion has one for each of its tokens.",
        )


def too_long_message(max_model_len: int) -> str:
    """Returns the message for a prompt that leaves no room for the token that vLLM generates."""
    return (
        f"is too long: the model takes {max_model_len:,} tokens, and vLLM keeps one of those to "
        f"generate. Shorten it, or score it with a window of at most {max_model_len - 1:,}."
    )


def check_vocabulary(top_k: int, largest_id: int, vocab_size: int) -> None:
    if top_k > vocab_size:
        raise OptionError(
            "top_k",
            f"is {top_k:,}, but the vocabulary has {vocab_size:,} tokens. "
            "Lower it, or ask for dense.",
        )
    check_id("gather", largest_id, vocab_size)


def check_id(option: str, largest_id: int, vocab_size: int) -> None:
    if largest_id >= vocab_size:
        raise OptionError(
            option,
            f"holds the id {largest_id}, but this model's ids end at {vocab_size - 1}. "
            "Take the ids from this model's tokenizer.",
        )
