"""Keeps each request's options in arrays, at the index of its *slot* in vLLM's model runner.

They are written once, when the request arrives. A step then reads those of its whole batch at once.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_logits.compute.segments import VIEW_OPTIONS, options_of
from vllm_logits.logits import NO_TARGET
from vllm_logits.request.spec import Part, Spec, ViewSpec


class LogitsRequest:
    """What a worker keeps of a request that asks for logits, besides its options."""

    def __init__(self, request: Any, prompt_len: int) -> None:
        self._request, self._prompt_len = request, prompt_len

    def prompt_targets(self, view: ViewSpec, first: int, stop: int) -> NDArray[np.int64]:
        """Returns the targets of these rows of a view of the prompt."""
        targets = self._next_tokens[view.positions_of(first, stop)]
        if view.next_ids and stop == view.num_rows:  # The `next_ids` rows come in one step.
            targets[-len(view.next_ids) :] = view.next_ids
        return targets

    @functools.cached_property
    def _next_tokens(self) -> NDArray[np.int64]:
        """Returns `[prompt_len]` next tokens, with `NO_TARGET` for embeddings and images."""
        request, tokens = self._request, np.full(self._prompt_len + 1, NO_TARGET, np.int64)
        if request.prompt_token_ids is not None:
            tokens[:-1] = request.prompt_token_ids[: self._prompt_len]
        if request.prompt_is_token_ids is not None:
            tokens[:-1][~np.asarray(request.prompt_is_token_ids)] = NO_TARGET
        for feature in request.mm_features or ():
            for first, last in feature.mm_position.extract_embeds_range():
                tokens[first : last + 1] = NO_TARGET
        return tokens[1:]


class PartSlots:
    """The views of one part, such as "output", by slot. `is_wanted` says which slots have one."""

    def __init__(self, part: Part, size: int) -> None:
        self.source, self.head = part.source, part.head
        self.is_wanted = np.zeros(size, bool)
        self.views = np.empty(size, object)
        self.options = np.zeros(size, VIEW_OPTIONS)
        self.starts = np.zeros(size, np.int64)

    def add(self, slot: int, view: ViewSpec) -> None:
        self.is_wanted[slot], self.views[slot], self.starts[slot] = True, view, view.start
        self.options[slot] = options_of(view, self.head)

    def remove(self, slot: int) -> None:
        self.is_wanted[slot], self.views[slot] = False, None


class Slots:
    """The running requests that ask for logits.

    Attributes:
        by_id: The slot of each of them.
        parts: The views of each part that any request has had, by the part's name.
        ids, requests, prompt_lens: Each slot's request id, `LogitsRequest` and prompt length.
    """

    def __init__(self, size: int) -> None:
        self.by_id: dict[str, int] = {}
        self.parts: dict[str, PartSlots] = {}
        self.ids, self.requests = np.empty(size, object), np.empty(size, object)
        self.prompt_lens = np.zeros(size, np.int64)

    def add(self, slot: int, request: Any, spec: Spec) -> None:
        """Adds vLLM's `NewRequestData`."""
        self.by_id[request.req_id], self.ids[slot] = slot, request.req_id
        self.requests[slot] = LogitsRequest(request, spec.prompt_len)
        self.prompt_lens[slot] = spec.prompt_len
        # A preempted request is added again. If it has generated, its prompt rows were sent.
        is_resumed = len(request.prefill_token_ids) > spec.prompt_len
        for name, part in spec.parts.items():
            if name not in self.parts:
                self.parts[name] = PartSlots(part, len(self.ids))
            if part.source != "prompt" or not is_resumed:
                self.parts[name].add(slot, part.view)

    def remove(self, request_id: str) -> None:
        if (slot := self.by_id.pop(request_id, None)) is not None:
            self.ids[slot] = self.requests[slot] = None
            for part in self.parts.values():
                part.remove(slot)
