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

from vllm_logits.checks import OptionError
from vllm_logits.logits import Logits
from vllm_logits.request.arrays import MAX_NEXT_IDS, TokenIds
from vllm_logits.request.options import View
from vllm_logits.request.spec import Positions, check_lists_of_ids, derived_seed, prompt_positions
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
        self._by_context: dict[bytes | int, list[Iterable[Prefill]]] = defaultdict(list)
        # Each choice is a prompt's index, and its token.
        self._choices: dict[_Question, list[tuple[int, int]]] = defaultdict(list)
        self._num_windows: dict[int, int] = {}
        self._arrived: dict[int, dict[int, Logits]] = defaultdict(dict)
        self._pooled: dict[int, torch.Tensor] = {}  # over the windows that have arrived

    def add_plain(self, index: int, prompt: Any, view: View) -> None:
        self._by_context[index].append([Prefill(prompt, view, [index])])

    def add(self, index: int, tokens: Tokens, view: View, windows: Windows | None) -> None:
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
            self._choices[_Question(context, offset, view)].append((index, int(ids[first])))
            self._by_context.setdefault(context, [])
            return
        if len(offsets) > 1:
            self._num_windows[index] = len(offsets)
        runs = zip(offsets, itertools.pairwise(np.append(firsts, len(rows))), strict=True)
        self._by_context[context].append(
            _request(index, ids, view, rows, slice(*run), int(start)) for start, run in runs
        )

    def finish(self, most_choices: int = MAX_NEXT_IDS) -> list[Prefill]:
        return list(self.prefills(most_choices))

    def prefills(
        self, most_choices: int = MAX_NEXT_IDS, refused: Container[int] = ()
    ) -> Iterator[Prefill]:
        """Makes each prefill when it is needed, and no more for a prompt once it is in `refused`.

        Those with one context are adjacent, so the cache still holds it. vLLM caches a block when
        it schedules it, so they share it even within one step.
        """
        for (context, offset, view), choices in self._choices.items():
            for first in range(0, len(choices), most_choices):
                indexes, next_ids = zip(*choices[first : first + most_choices], strict=True)
                own = _in_window(view, offset, start=-1, next_ids=next_ids)
                request = Prefill(np.frombuffer(context, np.int32), own, list(indexes), offset)
                self._by_context[context].append([request])
        self._choices.clear()
        for windows in itertools.chain.from_iterable(self._by_context.values()):
            yield from itertools.takewhile(lambda each: each.indexes[0] not in refused, windows)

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


def wanted_positions(tokens: Tokens, view: View, windows: Windows | None) -> Positions:
    """Returns the position of each row of a prompt's result, in its whole text."""
    if windows is not None and view.next_ids is not None:
        raise OptionError("next_ids", "cannot go with window. Give them as completions.")
    if tokens.is_target is None:
        return prompt_positions(view, len(tokens.ids))
    return np.flatnonzero(tokens.is_target[1:])


def longest_prefill(tokens: Tokens, positions: Positions, windows: Windows | None) -> int:
    """Returns the most tokens that one of a prompt's prefills has, without making them."""
    if _goes_whole(tokens, windows):
        return len(tokens.ids)
    rows = np.asarray(positions)
    return int((rows - _offsets(rows, windows)).max()) + 1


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
