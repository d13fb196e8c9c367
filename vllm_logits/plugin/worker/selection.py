"""Which rows of a step's batch are wanted, grouped so that each view is computed once."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_logits.logits import NO_TARGET
from vllm_logits.params import View
from vllm_logits.plugin.packet import Span
from vllm_logits.plugin.spec import PROMPT_PARTS, Spec

Ids = NDArray[np.int64]


class Wants:
    """What a worker keeps for one request."""

    def __init__(self, spec: Spec, request: Any) -> None:
        # A preempted request is added again. If it has generated a token, its prompt rows are out.
        resumed = len(request.prefill_token_ids) > spec.prompt_len
        self.spec = spec.without_prompt() if resumed else spec
        # Requests whose views differ only in `start` and `seed` can share a group.
        self.views = {
            part: dataclasses.replace(view, start=0, seed=None)
            for part, view in self.spec.views.items()
        }
        self.targets = prompt_targets(request, spec.prompt_len)


@dataclass
class Group:
    """Rows with the same source and view.

    Row r is row `offsets[r]` of the batch's request `owners[r]`: among its tokens in this step if
    the source is "prompt", and otherwise among the rows that it is sampled from. Those are raw if
    the source is "output", even where they serve as a prompt's last row.
    """

    source: str
    view: View
    of_prompts: bool
    spans: list[Span] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    prompt_targets: list[Ids] = field(default_factory=list)
    # For each span: its seed, and the position in the sequence that its part counts rows from.
    streams: list[tuple[int, int]] = field(default_factory=list)

    def add(
        self, owner: int, offsets: range, request_id: str, spec: Spec, part: str, at: int | None
    ) -> None:
        self.spans.append(Span(request_id, part, len(self.owners), len(offsets), at))
        self.owners += [owner] * len(offsets)
        self.offsets += offsets
        self.streams.append((spec.views[part].seed or 0, spec.prompt_len - 1 if at is None else 0))


def select(batch: Any, wanted: dict[str, Wants]) -> list[Group]:
    """Reads only what the host knows. Every rank gets the same groups in the same order."""
    groups: dict[tuple[str, View, bool], Group] = {}

    def group(*key: Any) -> Group:
        if (found := groups.get(key)) is None:
            found = groups[key] = Group(*key)
        return found

    firsts, drafts = batch.num_computed_prefill_tokens_np.tolist(), batch.num_draft_tokens_per_req
    for i, request_id in enumerate(batch.req_ids):
        if (wants := wanted.get(request_id)) is None:
            continue
        first, stop = firsts[i], firsts[i] + int(batch.num_scheduled_tokens[i])
        for part, view in wants.views.items():
            if part in PROMPT_PARTS:
                asked = wants.spec.positions(part)
                low, high = max(first, asked.start), min(stop, asked.stop)
                if low < high:
                    # vLLM runs the head on the last position anyway, to sample the first token.
                    last = asked.start + 1 == stop == batch.prefill_len_np[i]
                    last = last and not (drafts is not None and drafts[i])
                    rows = group("output" if last else "prompt", view, True)
                    offsets = range(1) if last else range(low - first, high - first)
                    rows.add(i, offsets, request_id, wants.spec, part, low)
                    rows.prompt_targets.append(wants.targets[low:high])
            elif stop >= batch.prefill_len_np[i]:
                # How many drafts pass is known only on the device, so take a row for each.
                candidates = range(1 if drafts is None else 1 + int(drafts[i]))
                group(part, view, False).add(i, candidates, request_id, wants.spec, part, None)
    return list(groups.values())


def prompt_targets(request: Any, prompt_len: int) -> Ids:
    """The token after each position; none where an embedding or an image stands in its place."""
    tokens = np.full(prompt_len + 1, NO_TARGET, np.int64)
    if request.prompt_token_ids is not None:
        tokens[:-1] = request.prompt_token_ids
    if request.prompt_is_token_ids is not None:
        tokens[:-1][~np.asarray(request.prompt_is_token_ids)] = NO_TARGET
    for feature in request.mm_features or ():
        for first, last in feature.mm_position.extract_embeds_range():
            tokens[first : last + 1] = NO_TARGET
    return tokens[1:]
