"""Makes the fewest requests that give each prompt its rows, and joins the rows that come back."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.arrays import AGGREGATES, merge_aggregates
from vllm_logits.checks import OptionError
from vllm_logits.logits import Logits, aggregates, per_row_arrays
from vllm_logits.request.id_lists import MAX_NEXT_IDS, TokenIds
from vllm_logits.request.options import View
from vllm_logits.request.spec import Positions, check_lists_of_ids, derived_seed, prompt_positions
from vllm_logits.scoring.arguments import Windows
from vllm_logits.tokens import Tokens


@dataclass(slots=True)
class Prefill:
    """A request for the rows of one prompt, or of one window of a prompt.

    Attributes:
        prompt: Token ids. A server may also be sent a text.
        indexes: The place, in the caller's list, of the prompt that gets these rows. One-token
            choices after the same context share a request, which then has an index for each row.
        offset: Where this window begins in the caller's prompt.
    """

    prompt: Any
    view: View
    indexes: list[int]
    offset: int = 0

    def halves(self) -> list["Prefill"]:
        """Splits a request that one-token choices share into two, each with half of them."""
        middle, found = len(self.indexes) // 2, []
        for half in (slice(middle), slice(middle, None)):
            view = dataclasses.replace(self.view, next_ids=(self.view.next_ids or ())[half])
            found.append(Prefill(self.prompt, view, self.indexes[half], self.offset))
        return found


class _Context(NamedTuple):
    """What one-token choices must have in common to share a request. `ids` holds int32 values."""

    ids: bytes
    offset: int
    view: View


class Plan:
    """The requests of one call, and its results so far.

    Attributes:
        completed: The results whose windows have all arrived, by the index of their prompt.
    """

    def __init__(self) -> None:
        self.completed: dict[int, Logits] = {}
        # Requests are grouped by the ids before the completion. A prompt without a completion is a
        # group of its own, whose key is its index.
        self._by_context: dict[bytes | int, list[Iterable[Prefill]]] = defaultdict(list)
        # A choice is a completion of one token. Each is listed as (prompt's index, token id).
        self._choices: dict[_Context, list[tuple[int, int]]] = defaultdict(list)
        self._num_windows: dict[int, int] = {}
        self._arrived: dict[int, dict[int, Logits]] = defaultdict(dict)
        self._aggregates: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)

    def add_plain(self, index: int, prompt: Any, view: View) -> None:
        """Adds a prompt that is sent as it is, in one request."""
        self._by_context[index].append([Prefill(prompt, view, [index])])

    def add(self, index: int, tokens: Tokens, view: View, windows: Windows | None) -> None:
        """Adds a prompt whose wanted rows follow from its targets, or else from its view."""
        ids, positions = tokens.ids, wanted_positions(tokens, view, windows)
        if _goes_whole(tokens, windows):
            return self.add_plain(index, ids, view)
        check_lists_of_ids(view, len(positions))
        rows = np.asarray(positions)
        offsets, firsts = np.unique(_offsets(rows, windows), return_index=True)
        offset, first = int(offsets[0]), int(rows[0]) + 1
        context = index if tokens.is_target is None else ids[offset:first].tobytes()
        is_choice = len(rows) == 1 and not isinstance(view.gather, TokenIds)
        if is_choice and isinstance(context, bytes):
            self._choices[_Context(context, offset, view)].append((index, int(ids[first])))
            self._by_context.setdefault(context, [])
            return
        if len(offsets) > 1:
            self._num_windows[index] = len(offsets)
        runs = zip(offsets, itertools.pairwise(np.append(firsts, len(rows))), strict=True)
        self._by_context[context].append(
            _request(index, ids, view, rows, slice(*run), int(start)) for start, run in runs
        )

    def prefills(self, refused: Container[int] = ()) -> Iterator[Prefill]:
        """Yields the requests lazily, and none for a prompt once its index is in `refused`.

        Requests with the same context are adjacent, so that the prefix cache still holds it. vLLM
        caches a block when it schedules it, so they share the context even within one step.
        """
        for (context, offset, view), choices in self._choices.items():
            for first in range(0, len(choices), MAX_NEXT_IDS):
                indexes, next_ids = zip(*choices[first : first + MAX_NEXT_IDS], strict=True)
                own = _in_window(view, offset, start=-1, next_ids=next_ids)
                request = Prefill(np.frombuffer(context, np.int32), own, list(indexes), offset)
                self._by_context[context].append([request])
        self._choices.clear()
        for windows in itertools.chain.from_iterable(self._by_context.values()):
            yield from itertools.takewhile(lambda each: each.indexes[0] not in refused, windows)

    def receive(self, request: Prefill, rows: Logits) -> None:
        """Takes the rows of one request. A prompt's windows may arrive in any order."""
        rows.start += request.offset
        if len(request.indexes) > 1:
            for row, index in enumerate(request.indexes):
                self.completed[index] = _one_row(rows, row)
        elif (index := request.indexes[0]) not in self._num_windows:
            self.completed[index] = rows
        else:
            # Aggregates such as `pooled` are merged at once. One for each window would fill memory.
            if own := aggregates(rows):
                self._aggregates[index] = merge_aggregates(self._aggregates[index], own)
                # The other arrays are copied, because they may share a buffer with the aggregates.
                copies = {name: array.clone() for name, array in per_row_arrays(rows).items()}
                vars(rows).update(copies | dict.fromkeys(own))
            self._arrived[index][request.offset] = rows
            if len(self._arrived[index]) == self._num_windows[index]:
                pieces = self._arrived.pop(index)
                self.completed[index] = Logits.concat(pieces[key] for key in sorted(pieces))
                vars(self.completed[index]).update(self._aggregates.pop(index, {}))


def wanted_positions(tokens: Tokens, view: View, windows: Windows | None) -> Positions:
    """Returns the position of each row of a prompt's result, in its whole text."""
    if windows is not None and view.next_ids is not None:
        raise OptionError("next_ids", "cannot go with window. Give them as completions.")
    if tokens.is_target is None:
        return prompt_positions(view, len(tokens.ids))
    return np.flatnonzero(tokens.is_target[1:])


def longest_prefill(tokens: Tokens, positions: Positions, windows: Windows | None) -> int:
    """Returns the length of a prompt's longest request, without making the requests."""
    if _goes_whole(tokens, windows):
        return len(tokens.ids)
    rows = np.asarray(positions)
    return int((rows - _offsets(rows, windows)).max()) + 1


def spans_of(positions: NDArray[Any]) -> NDArray[Any]:
    """Returns `[N, 2]`: the start and the end of each run of consecutive positions."""
    gaps = np.flatnonzero(np.diff(positions) > 1)
    return np.stack([positions[[0, *(gaps + 1)]], positions[[*gaps, -1]] + 1], axis=1)


def _goes_whole(tokens: Tokens, windows: Windows | None) -> bool:
    return tokens.is_target is None and (windows is None or len(tokens.ids) <= windows.size)


def _offsets(positions: NDArray[np.int64], windows: Windows | None) -> NDArray[np.int64]:
    """Returns, for each position, where the first window that holds it begins."""
    if windows is None:
        return np.zeros_like(positions)
    return np.maximum(0, (positions - windows.size) // windows.stride + 1) * windows.stride


def _request(
    index: int,
    ids: NDArray[np.int32],
    view: View,
    positions: NDArray[np.int64],
    rows: slice,
    offset: int,
) -> Prefill:
    """Returns the request for `positions[rows]`, which lie in the window that begins at `offset`.

    Its prompt ends at the last wanted position. The next token is given only as that row's target.
    """
    own = positions[rows] - offset
    stop = offset + int(own[-1]) + 1
    options: dict[str, Any] = {"next_ids": ids[stop : stop + 1] if stop < len(ids) else None}
    if own[-1] - own[0] >= len(own):  # The positions have gaps.
        options |= {"start": 0, "spans": spans_of(own)}
    else:
        options |= {"start": int(own[0]), "spans": None}
    if isinstance(view.gather, TokenIds) and len(own) < len(positions):
        options["gather"] = np.asarray(view.gather)[rows]
    return Prefill(ids[offset:stop], _in_window(view, offset, **options), [index], offset)


def _in_window(view: View, offset: int, **options: Any) -> View:
    """Returns the view of one window, with `options` changed.

    Samples depend on the position within the window, so each later window needs its own seed.
    """
    if offset and view.seed is not None:
        options["seed"] = derived_seed(view.seed, offset)
    return dataclasses.replace(view, **options)


def _one_row(rows: Logits, row: int) -> Logits:
    """Copies one row. All the rows share a position, so an aggregate is the same for each."""
    arrays: dict[str, Any] = {
        name: (array if name in AGGREGATES else array[row : row + 1]).clone()
        for name, array in rows.arrays().items()
    }
    return Logits(**rows.description(), **arrays)
