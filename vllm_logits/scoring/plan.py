"""Makes the fewest requests that give each prompt its rows, and joins the rows that come back."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_logits.checks import OptionError
from vllm_logits.logits import Logits
from vllm_logits.request.arrays import MAX_NEXT_IDS, TokenIds
from vllm_logits.request.options import View
from vllm_logits.request.spec import check_lists_of_ids, derived_seed, prompt_positions
from vllm_logits.scoring.inputs import Windows
from vllm_logits.tokens import Tokens


@dataclass(slots=True)
class Prefill:
    """One request to the engine.

    Attributes:
        indexes: Of the caller's prompt whose rows these are. One-token choices share a prefill,
            which then has an index for each row.
        offset: The position, in that prompt's whole text, of the first token of `prompt`.
    """

    prompt: Any
    view: View
    indexes: list[int]
    offset: int = 0

    def halves(self) -> list["Prefill"]:
        """Of the choices that share it."""
        middle, found = len(self.indexes) // 2, []
        for half in (slice(middle), slice(middle, None)):
            view = dataclasses.replace(self.view, next_ids=(self.view.next_ids or ())[half])
            found.append(Prefill(self.prompt, view, self.indexes[half], self.offset))
        return found


class _Question(NamedTuple):
    """What one-token choices must have in common to share a prefill. `context` is int32 ids."""

    context: bytes
    offset: int
    view: View


class Plan:
    """The requests of one call, and its results so far.

    Attributes:
        completed: The results that are whole, by index.
    """

    def __init__(self) -> None:
        self.completed: dict[int, Logits] = {}
        # A prompt without a completion shares nothing, and has its index as its key.
        self._by_context: dict[bytes | int, list[Prefill]] = defaultdict(list)
        # Each choice is a prompt's index, and its token.
        self._choices: dict[_Question, list[tuple[int, int]]] = defaultdict(list)
        self._num_windows: dict[int, int] = {}
        self._arrived: dict[int, dict[int, Logits]] = defaultdict(dict)
        self._pooled: dict[int, torch.Tensor] = {}  # over the windows that have arrived

    def add_plain(self, index: int, prompt: Any, view: View) -> None:
        self._by_context[index].append(Prefill(prompt, view, [index]))

    def add(self, index: int, tokens: Tokens, view: View, windows: Windows | None) -> None:
        ids, is_target = tokens.ids, tokens.is_target
        if windows is not None and view.next_ids is not None:
            raise OptionError("next_ids", "cannot go with window. Give them as completions.")
        if is_target is not None:
            positions = np.flatnonzero(is_target[1:])
        elif windows is None or len(ids) <= windows.size:
            return self.add_plain(index, ids, view)
        else:
            positions = np.asarray(prompt_positions(view, len(ids)))
        check_lists_of_ids(view, len(positions))
        runs = list(_by_window(positions, windows))
        first = int(positions[0]) + 1 if len(positions) else 0
        context = index if is_target is None else ids[runs[0][0] : first].tobytes()
        is_choice = len(positions) == 1 and not isinstance(view.gather, TokenIds)
        if is_choice and isinstance(context, bytes):
            self._choices[_Question(context, runs[0][0], view)].append((index, int(ids[first])))
            self._by_context.setdefault(context, [])
            return
        if len(runs) > 1:
            self._num_windows[index] = len(runs)
        for offset, rows in runs:
            self._by_context[context].append(_request(index, ids, view, positions, rows, offset))

    def finish(self, most_choices: int = MAX_NEXT_IDS) -> list[Prefill]:
        """The prefills. Those with one context are adjacent, so the cache still holds it.

        vLLM caches a block when it schedules it, so they share it even within one step.
        """
        for (context, offset, view), choices in self._choices.items():
            for first in range(0, len(choices), most_choices):
                indexes, next_ids = zip(*choices[first : first + most_choices], strict=True)
                own = _in_window(view, offset, start=-1, next_ids=next_ids)
                request = Prefill(np.frombuffer(context, np.int32), own, list(indexes), offset)
                self._by_context[context].append(request)
        self._choices.clear()
        return [request for requests in self._by_context.values() for request in requests]

    def receive(self, request: Prefill, rows: Logits) -> None:
        rows.start += request.offset
        if len(request.indexes) > 1:
            for row, index in enumerate(request.indexes):
                self.completed[index] = _one_row(rows, row)
        elif (index := request.indexes[0]) not in self._num_windows:
            self.completed[index] = rows
        else:
            if (pooled := rows.pooled) is not None:  # A vector for each window would fill memory.
                self._pooled[index] = pooled.maximum(self._pooled.get(index, pooled))
                rows.pooled = None
                for name, array in rows.arrays().items():  # They may share the vector's buffer.
                    setattr(rows, name, array.clone())
            self._arrived[index][request.offset] = rows
            if len(self._arrived[index]) == self._num_windows[index]:
                pieces = self._arrived.pop(index)
                self.completed[index] = Logits.concat(pieces[key] for key in sorted(pieces))
                self.completed[index].pooled = self._pooled.pop(index, None)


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
) -> Prefill:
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
    return Prefill(ids[offset:stop], _in_window(view, offset, **options), [index], offset)


def _in_window(view: View, offset: int, **options: Any) -> View:
    """Draws follow the position in a window, so each later window needs a seed of its own."""
    if offset and view.seed is not None:
        options["seed"] = derived_seed(view.seed, offset)
    return dataclasses.replace(view, **options)


def _one_row(rows: Logits, row: int) -> Logits:
    """Copies one row. All the rows share a position, so `pooled` is the same for each."""
    arrays: dict[str, Any] = {
        name: (array if name == "pooled" else array[row : row + 1]).clone()
        for name, array in rows.arrays().items()
    }
    return Logits(**rows.description(), **arrays)
