"""Makes the fewest requests that give each prompt its rows, and joins the rows that come back."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_logits.checks import OptionError
from vllm_logits.logits import Logits
from vllm_logits.request.arrays import MAX_NEXT_IDS, TokenIds
from vllm_logits.request.options import View
from vllm_logits.request.spec import check_lists_of_ids, derived_seed, prompt_positions
from vllm_logits.scoring.inputs import Windows
from vllm_logits.scoring.tokens import Tokens


@dataclass(slots=True)
class Request:
    """One prefill.

    Attributes:
        owners: The index of the prompt whose rows these are. One-token choices share a request,
            which then has an owner for each row.
        offset: The position, in the owner's text, of the first token of `prompt`.
    """

    prompt: Any
    view: View
    owners: list[int]
    offset: int = 0

    def of_some_owners(self, chosen: slice) -> "Request":
        view = dataclasses.replace(self.view, next_ids=(self.view.next_ids or ())[chosen])
        return Request(self.prompt, view, self.owners[chosen], self.offset)


class Plan:
    """The requests of one call, and its results so far.

    Attributes:
        completed: The results that are whole, by index.
    """

    def __init__(self) -> None:
        self.completed: dict[int, Logits] = {}
        self._by_context: dict[object, list[Request]] = defaultdict(list)
        self._choices: dict[object, list[tuple[int, int]]] = defaultdict(list)
        self._num_windows: dict[int, int] = {}
        self._arrived: dict[int, dict[int, Logits]] = defaultdict(dict)

    def add_plain(self, index: int, prompt: Any, view: View) -> None:
        self._by_context[index].append(Request(prompt, view, [index]))

    def add(self, index: int, tokens: Tokens, view: View, windows: Windows | None) -> None:
        ids, start = tokens
        if start is not None:
            positions = np.arange(start - 1, len(ids) - 1)
        elif windows is None or len(ids) <= windows.size:
            return self.add_plain(index, ids, view)
        elif view.next_ids is not None:
            raise OptionError("next_ids", "cannot go with window. Give them as completions.")
        else:
            positions = np.asarray(prompt_positions(view, len(ids)))
        check_lists_of_ids(view, len(positions))
        runs = list(_by_window(positions, windows))
        context = index if start is None else ids[runs[0][0] : start].tobytes()
        if len(positions) == 1 and start is not None and not isinstance(view.gather, TokenIds):
            self._choices[context, runs[0][0], view].append((index, int(ids[-1])))
            self._by_context.setdefault(context, [])
            return
        if len(runs) > 1:
            self._num_windows[index] = len(runs)
        for offset, rows in runs:
            self._by_context[context].append(_request(index, ids, view, positions, rows, offset))

    def requests(self) -> list[Request]:
        """Those with one context are adjacent, so that the prefix cache still holds it.

        vLLM caches a block when it schedules it, so they share it even within one step.
        """
        key: Any
        for key, choices in self._choices.items():
            context, offset, view = key
            for first in range(0, len(choices), MAX_NEXT_IDS):
                owners, next_ids = zip(*choices[first : first + MAX_NEXT_IDS], strict=True)
                own = _in_window(view, offset, start=-1, next_ids=next_ids)
                request = Request(np.frombuffer(context, np.int32), own, list(owners), offset)
                self._by_context[context].append(request)
        self._choices.clear()
        return [request for requests in self._by_context.values() for request in requests]

    def receive(self, request: Request, rows: Logits) -> None:
        rows.start += request.offset
        if len(request.owners) > 1:
            for row, index in enumerate(request.owners):
                self.completed[index] = _one_row(rows, row)
        elif (index := request.owners[0]) not in self._num_windows:
            self.completed[index] = rows
        else:
            self._arrived[index][request.offset] = rows
            if len(self._arrived[index]) == self._num_windows[index]:
                pieces = self._arrived.pop(index)
                self.completed[index] = Logits.concat(pieces[key] for key in sorted(pieces))


def _by_window(
    positions: NDArray[np.int64], windows: Windows | None
) -> Iterator[tuple[int, slice]]:
    """Where each needed window begins, and the rows for which it is the first to hold them."""
    if windows is None:
        yield 0, slice(0, len(positions))
        return
    numbers = np.maximum(0, (positions - windows.size) // windows.stride + 1)
    needed, firsts = np.unique(numbers, return_index=True)
    for number, first, stop in zip(needed, firsts, [*firsts[1:], len(positions)], strict=True):
        yield int(number) * windows.stride, slice(first, stop)


def _request(
    index: int,
    ids: NDArray[np.int32],
    view: View,
    positions: NDArray[np.int64],
    rows: slice,
    offset: int,
) -> Request:
    """The prompt ends at the last wanted position, and the token after that is only a target."""
    own = positions[rows] - offset
    stop = offset + int(own[-1]) + 1
    options: dict[str, Any] = {"next_ids": ids[stop : stop + 1] if stop < len(ids) else None}
    if len(gaps := np.flatnonzero(np.diff(own) > 1)):
        spans = np.stack([own[[0, *(gaps + 1)]], own[[*gaps, -1]] + 1], axis=1)
        options |= {"start": 0, "spans": spans}
    else:
        options |= {"start": int(own[0]), "spans": None}
    if isinstance(view.gather, TokenIds) and len(own) < len(positions):
        options["gather"] = np.asarray(view.gather)[rows]
    return Request(ids[offset:stop], _in_window(view, offset, **options), [index], offset)


def _in_window(view: View, offset: int, **options: Any) -> View:
    """Draws follow the position in a window, so each later window needs a seed of its own."""
    if offset and view.seed is not None:
        options["seed"] = derived_seed(view.seed, offset)
    return dataclasses.replace(view, **options)


def _one_row(rows: Logits, row: int) -> Logits:
    """A copy, which keeps no other row alive. All are of one position, so `pooled` fits each."""
    arrays: dict[str, Any] = {
        name: (array if name == "pooled" else array[row : row + 1]).clone()
        for name, array in rows.arrays().items()
    }
    return Logits(**rows.description(), **arrays)
