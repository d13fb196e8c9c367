"""Finds the wanted rows in a step's batch. It reads only host arrays, so it never synchronises."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_logits.compute.plan import Segment
from vllm_logits.logits import NO_TARGET
from vllm_logits.request.spec import Spec


class LogitsRequest:
    """What a worker keeps for a request that asks for logits."""

    def __init__(self, spec: Spec, request: Any) -> None:
        self.id, self.prompt_len, self._request = request.req_id, spec.prompt_len, request
        # A preempted request is added again. If it has generated, its prompt rows were sent.
        resumed = len(request.prefill_token_ids) > spec.prompt_len
        self.parts = {
            name: part
            for name, part in spec.parts.items()
            if part.source != "prompt" or not resumed
        }

    @functools.cached_property
    def prompt_targets(self) -> NDArray[np.int64]:
        """Returns `[prompt_len]` next tokens, with `NO_TARGET` for embeddings and images."""
        request, tokens = self._request, np.full(self.prompt_len + 1, NO_TARGET, np.int64)
        if request.prompt_token_ids is not None:
            tokens[:-1] = request.prompt_token_ids[: self.prompt_len]
        if request.prompt_is_token_ids is not None:
            tokens[:-1][~np.asarray(request.prompt_is_token_ids)] = NO_TARGET
        for feature in request.mm_features or ():
            for first, last in feature.mm_position.extract_embeds_range():
                tokens[first : last + 1] = NO_TARGET
        return tokens[1:]


@dataclass(slots=True, eq=False)
class SelectedRows(Segment):
    """The rows of one part of one request in this step.

    Attributes:
        batch_index: The request's index in the batch.
        offsets: `[count]`, each row's index among the request's tokens in this step (prompt rows),
            or among the request's rows of the sampler's logits.
    """

    request: LogitsRequest
    part: str
    is_generated: bool
    batch_index: int
    offsets: NDArray[np.int64]

    def prompt_targets(self) -> NDArray[np.int64]:
        view, stop = self.view, self.first + self.count
        targets = self.request.prompt_targets[view.positions_of(self.first, stop)]
        if view.next_ids and stop == view.num_rows:  # The `next_ids` rows come in one step.
            targets[-len(view.next_ids) :] = view.next_ids
        return targets


def select(batch: Any, requests: dict[str, LogitsRequest]) -> dict[str, list[SelectedRows]]:
    """Returns the wanted rows, which are the same on every rank, by the source of their logits.

    The sources are our own call of the LM head ("prompt"), vLLM's call of it ("output"), and vLLM's
    sampler ("processed").
    """
    selected: dict[str, list[SelectedRows]] = {"prompt": [], "output": [], "processed": []}
    begins = batch.num_computed_prefill_tokens_np.tolist()
    lengths, prefill_lens = batch.num_scheduled_tokens.tolist(), batch.prefill_len_np.tolist()
    for i, request_id in enumerate(batch.req_ids):
        if (request := requests.get(request_id)) is None:
            continue
        begin, end = begins[i], begins[i] + lengths[i]
        all_drafts = batch.num_draft_tokens_per_req
        drafts = 0 if all_drafts is None else int(all_drafts[i])
        for name, part in request.parts.items():
            source, view, is_generated = part.source, part.view, part.source != "prompt"
            if is_generated:
                # Only the device knows how many draft tokens are accepted, so each gets a row.
                first, offsets = 0, np.arange(1 + drafts if end >= prefill_lens[i] else 0)
            elif begin >= request.prompt_len:
                continue
            else:
                first = view.rows_before(begin)
                offsets = view.positions_of(first, view.rows_before(end)) - begin
                # vLLM runs the head on the last position anyway, to sample the first token.
                if view.start + 1 == end == prefill_lens[i] and not (drafts or view.next_ids):
                    source, offsets = "output", np.arange(1)
            if count := len(offsets):
                # Generated rows are pooled in the front end, as a stop string may still cut some.
                pools_each_row = is_generated
                segment = (view, part.head, first, count, pools_each_row)
                selected[source].append(
                    SelectedRows(*segment, request, name, is_generated, i, offsets)
                )
    return selected
