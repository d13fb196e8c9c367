"""Validates the options that hold many numbers: `gather`, `next_ids` and `spans`.

An error names only the place inside the option, such as `[2]`. `fields.validate` adds the option.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pybase64
import torch
from numpy.typing import NDArray

from vllm_logits.checks import OptionError, is_integer, refuse

PADDING = -1
MAX_PER_ROW = 1 << 20  # `gather` and `sample` may each return this many values in a row.
MAX_NEXT_IDS = 256  # Each id adds a row of logits, and all are computed in one engine step.
MAX_SPANS = 1 << 19  # This is enough for every other position of a million tokens.
_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
_INT32_MAX = 2**31 - 1


class TokenIds(msgspec.Struct, frozen=True):
    """The validated, immutable ids of `gather`: `[N]` if all rows share them, or `[R, N]`."""

    data: bytes  # The ids are int32.
    shape: tuple[int, ...]
    largest: int

    def __repr__(self) -> str:
        return f"TokenIds(shape={list(self.shape)})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(np.frombuffer(self.data, np.int32).reshape(self.shape), dtype, copy=copy)

    def encoded(self) -> dict[str, Any]:
        """Returns the ids in the base64 form that arrays have in HTTP replies."""
        data = pybase64.b64encode_as_string(self.data)
        return {"dtype": "int32", "shape": list(self.shape), "data": data}


class IdList(tuple[int, ...]):
    """The tuple that `View.gather` holds if all rows share their ids. It is validated only once."""

    @functools.cached_property
    def checked(self) -> TokenIds:
        return _read_ids(self)


class _Checked(NamedTuple):
    """The flat lists that one call has checked.

    Attributes:
        by_identity: Maps a list's `id` to the list, which keeps that `id` in use, and its result.
        by_content: Maps the ids to their result, so that equal lists travel to the engine as one.
    """

    by_identity: dict[int, tuple[Any, IdList]]
    by_content: dict[bytes, IdList]


_checked: ContextVar[_Checked | None] = ContextVar("checked", default=None)


@contextlib.contextmanager
def checking_once() -> Iterator[None]:
    """Checks a list that several requests of one call share only once. It must not change."""
    token = _checked.set(_Checked({}, {}))
    try:
        yield
    finally:
        _checked.reset(token)


def read_gather(value: Any) -> IdList | TokenIds:
    if isinstance(value, IdList) and "checked" in vars(value):
        return value
    by_identity, by_content = _checked.get() or _Checked({}, {})
    if id(value) in by_identity:
        return by_identity[id(value)][1]
    ids = value if isinstance(value, TokenIds) else _read_ids(value)
    if len(ids.shape) == 2:
        return ids
    if (flat := by_content.get(ids.data)) is None:
        flat = by_content[ids.data] = IdList(np.asarray(ids).tolist())
        flat.checked = ids
    by_identity[id(value)] = value, flat
    return flat


def _read_ids(value: Any) -> TokenIds:
    given = _decoded(value) if isinstance(value, Mapping) else _as_numpy(value)
    if not _is_list(given) or not len(given):
        refuse("", "a list of one or more token ids, or such a list for each row", value)
    by_row = _is_list(given[0])
    check_width(len(given[0]) if by_row else len(given))
    if by_row:
        _check_rectangular(given)
    ids = _token_ids(given, by_row)
    return TokenIds(ids.tobytes(), ids.shape, int(ids.max()))


def _token_ids(given: Any, by_row: bool) -> NDArray[np.int32]:
    lowest = PADDING if by_row else 0
    expected = f"a token id (an integer of 0 or more){', or -1 to pad' if by_row else ''}"
    ids = _integers(given, by_row, expected)
    if ids.min() < lowest:
        place = np.unravel_index(np.argmax(ids < lowest), ids.shape)
        refuse(_path(place), expected, int(ids[place]))
    if (largest := int(ids.max())) > _INT32_MAX:
        raise OptionError("", f"holds the id {largest}, which is past any vocabulary.")
    return ids.astype(np.int32, copy=False)


def read_id_list(value: Any) -> NDArray[np.int32]:
    """Validates one flat list of token ids, and returns it as an array."""
    given = _as_numpy(value)
    if not _is_list(given) or not len(given):
        refuse("", "a list of one or more token ids", value)
    return _token_ids(given, by_row=False)


def read_next_ids(value: Any) -> tuple[int, ...]:
    if _is_list(value) and len(value) > MAX_NEXT_IDS:
        raise OptionError(
            "",
            f"has {len(value):,} ids; the limit is {MAX_NEXT_IDS}. For more, use gather, or score "
            "them as completions.",
        )
    return tuple(read_id_list(value).tolist())


def read_spans(value: Any) -> tuple[tuple[int, int], ...]:
    given, expected = _as_numpy(value), "a pair [first, stop] with 0 <= first < stop"
    if not _is_list(given) or not len(given):
        refuse("", "a list of one or more [first, stop] pairs, such as [[2, 5], [8, 9]]", value)
    if len(given) > MAX_SPANS:
        raise OptionError(
            "",
            f"has {len(given):,} spans; the limit is {MAX_SPANS:,}. Merge those that touch, or "
            "ask for more rows and slice the result.",
        )
    for index, span in enumerate(() if _is_table(given, 2) else given):
        if isinstance(span, range) or not _is_list(span) or len(span) != 2:
            refuse(f"[{index}]", expected, span)
    firsts, stops = _integers(given, True, "a position (an integer)").T
    if len(wrong := np.flatnonzero((firsts < 0) | (firsts >= stops))):
        refuse(f"[{wrong[0]}]", expected, [int(firsts[wrong[0]]), int(stops[wrong[0]])])
    if len(wrong := np.flatnonzero(firsts[1:] < stops[:-1])):
        raise OptionError(
            f"[{wrong[0] + 1}]",
            f"begins at {firsts[wrong[0] + 1]}, but the span before it stops at "
            f"{stops[wrong[0]]}. Give spans in ascending order, and merge those that overlap.",
        )
    return tuple(zip(firsts.tolist(), stops.tolist(), strict=True))


def check_width(width: int) -> int:
    if width > MAX_PER_ROW:
        raise OptionError(
            "",
            f"asks for {width:,} ids a row; the limit is {MAX_PER_ROW:,}. "
            "Ask for fewer, or for dense, which has every logit.",
        )
    return width


def _check_rectangular(rows: Any) -> None:
    if not (width := len(rows[0])):
        refuse("[0]", "a list of one or more token ids", rows[0])
    for index, row in enumerate(() if _is_table(rows, width) else rows):
        if not _is_list(row):
            refuse(f"[{index}]", "a list of token ids, as the first is", row)
        if len(row) != width:
            raise OptionError(
                "[0]",
                f"must be a token id, or a list as long as the others, but its length is {width} "
                f"and that of list {index} is {len(row)}. Pad the shorter lists with {PADDING}.",
            )


def _is_table(rows: Any, width: int) -> bool:
    """Returns whether every row has `width` entries. It is faster than a loop in Python."""
    if isinstance(rows, np.ndarray):
        return rows.shape[1:2] == (width,)
    return set(map(type, rows)) <= {list, tuple} and set(map(len, rows)) == {width}


def _integers(given: Any, nested: bool, expected: str) -> NDArray[Any]:
    """Converts integers, flat or nested, to an array. numpy alone would read True and 1.5 as 1."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "iu" and given.ndim == 1 + nested:
        return given
    shape = (len(given), len(given[0])) if nested else (len(given),)
    rows = (
        row.tolist() if hasattr(row, "tolist") else row for row in (given if nested else [given])
    )
    values = list(itertools.chain.from_iterable(rows))
    if set(map(type, values)) != {int}:
        for index, value in enumerate(values):
            if not is_integer(value):
                refuse(_path(np.unravel_index(index, shape)), expected, value)
    try:
        return np.array(values, np.int64).reshape(shape)
    except OverflowError:  # The caller checks the range, and reports the value.
        return np.array(values, object).reshape(shape)


def _decoded(array: Mapping[Any, Any]) -> NDArray[Any]:
    try:
        if array.keys() == {"dtype", "shape", "data"} and array["dtype"] in ("int32", "int64"):
            values = np.frombuffer(pybase64.b64decode(array["data"], validate=True), array["dtype"])
            if len(array["shape"]) in (1, 2) and math.prod(map(int, array["shape"])) == len(values):
                return values.reshape(array["shape"])
    except (TypeError, ValueError, OverflowError):
        pass
    expected = '{"dtype": "int32" or "int64", "shape": [rows, ids], "data": base64 of that many}'
    refuse("", f"a list, or {expected}", array)


def _as_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def _is_list(value: Any) -> bool:
    return isinstance(value, _LISTS) and getattr(value, "ndim", 1) > 0


def _path(place: tuple[Any, ...]) -> str:
    return "".join(f"[{index}]" for index in place)
