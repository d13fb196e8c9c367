"""Finds the wanted rows in a step's batch. It reads only host arrays, so it never synchronises."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_logits.compute.segments import Integers, Segments
from vllm_logits.logits import NO_TARGET
from vllm_logits.plugin.worker.slots import PartSlots, Slots


@dataclass(eq=False)
class SelectedRows(Segments):
    """The rows of one part in this step, with a segment for each request that has any.

    Attributes:
        part: The part's name in the requests' specs.
        source: Where the logits come from: our own call of the LM head ("prompt"), vLLM's call of
            it ("output"), or vLLM's sampler ("processed").
        is_generated: Whether the rows are those of generated tokens, rather than of the prompt.
        batch_indices: Each request's index in the batch.
        begins: The position of each request's first token in this step, if it is a prefill.
        request_ids, requests, prompt_lens: As in `Slots`.
    """

    part: str
    source: str
    is_generated: bool
    batch_indices: Integers
    begins: Integers
    request_ids: NDArray[np.object_]
    requests: NDArray[np.object_]
    prompt_lens: Integers

    def offsets(self) -> Integers:
        """Returns `[rows]`, each row's index among its request's tokens in this step if the source
        is "prompt", and otherwise among its request's rows of the sampler's logits.
        """
        if self.source != "prompt":
            return self.within if self.is_generated else np.zeros_like(self.within)
        positions = [view.positions_of(first, stop) for view, first, stop in self._row_ranges()]
        return np.concatenate(positions) - self.begins[self.owners]

    def prompt_targets(self) -> Integers:
        """Returns `[rows]` targets. A prompt's last position has none, unless `next_ids` has."""
        if self.source != "prompt":
            return np.array([x for view in self.views for x in view.next_ids or [NO_TARGET]])
        pairs = zip(self.requests, self._row_ranges(), strict=True)
        return np.concatenate([request.prompt_targets(*rows) for request, rows in pairs])

    def _row_ranges(self) -> Iterator[tuple[Any, int, int]]:
        stops = self.firsts + self.counts
        return zip(self.views, self.firsts.tolist(), stops.tolist(), strict=True)


def select(batch: Any, slots: Slots) -> list[SelectedRows]:
    """Returns the wanted rows of each part and source. They are the same on every rank.

    Generated rows take a fixed number of array operations. Only prefills are looked at one by one.
    """
    batch_slots = batch.idx_mapping_np
    begins = np.array(batch.num_computed_prefill_tokens_np, np.int64)
    ends, drafts = begins + batch.num_scheduled_tokens, np.zeros_like(begins)
    if batch.num_draft_tokens_per_req is not None:
        drafts += batch.num_draft_tokens_per_req
    is_sampled = ends >= batch.prefill_len_np
    found = []

    def add(name: str, source: str, is_chosen: Any, firsts: Integers, counts: Integers) -> None:
        """Adds the rows of the chosen requests. The arrays have an entry for each of the batch."""
        if len(chosen := (is_chosen & (counts > 0)).nonzero()[0]):
            part, own = slots.parts[name], batch_slots[chosen]
            is_generated = part.source != "prompt"
            selected = SelectedRows(
                part.head,
                # Generated rows are pooled in the front end, as a stop string may still cut some.
                pools_each_row=is_generated,
                views=part.views[own],
                options=part.options.take(own),
                firsts=firsts[chosen],
                counts=counts[chosen],
                part=name,
                source=source,
                is_generated=is_generated,
                batch_indices=chosen,
                begins=begins[chosen],
                request_ids=slots.ids[own],
                requests=slots.requests[own],
                prompt_lens=slots.prompt_lens[own],
            )
            found.append(selected)

    for name, part in slots.parts.items():
        if not (is_wanted := part.is_wanted[batch_slots]).any():
            continue
        if part.source != "prompt":
            # Only the device knows how many draft tokens are accepted, so each gets a row.
            add(name, part.source, is_wanted & is_sampled, np.zeros_like(begins), 1 + drafts)
        elif (is_wanted := is_wanted & (begins < slots.prompt_lens[batch_slots])).any():
            firsts, counts = _prompt_rows(part, batch_slots, is_wanted, begins, ends)
            # vLLM runs the head on the last position anyway, to sample the first token.
            is_last = is_sampled & (part.starts[batch_slots] + 1 == ends) & (drafts == 0)
            add(name, "output", is_last, firsts, counts)
            add(name, "prompt", ~is_last, firsts, counts)
    return found


def _prompt_rows(
    part: PartSlots, batch_slots: Any, is_wanted: Any, begins: Integers, ends: Integers
) -> tuple[Integers, Integers]:
    """Returns each request's first row of this part in this step, and its number of rows."""
    views = part.views[batch_slots[is_wanted]]
    firsts, stops = np.zeros_like(begins), np.zeros_like(begins)
    for rows, positions in ((firsts, begins), (stops, ends)):
        pairs = zip(views, positions[is_wanted].tolist(), strict=True)
        rows[is_wanted] = [view.rows_before(position) for view, position in pairs]
    return firsts, stops - firsts
