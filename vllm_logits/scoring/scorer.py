"""Scores prompts on any `Backend`: all at once, or as a stream."""

import collections
import contextlib
from collections.abc import Iterable, Iterator

from tqdm.auto import tqdm

from vllm_logits.logits import Logits
from vllm_logits.request.options import View
from vllm_logits.scoring.arguments import MIN_PROMPTS_FOR_BAR, Prompt, Windows, noting_index
from vllm_logits.scoring.backend import Backend, Refusal
from vllm_logits.scoring.plan import Plan, Prefill
from vllm_logits.tokens import Tokens


def score_all(
    backend: Backend, prompts: list[Prompt], windows: Windows | None = None, progress: bool = False
) -> list[Logits]:
    """Returns each prompt's rows. Prompts that have the same context share its computation.

    The first error is raised, with a note that names its prompt.
    """
    plan, encoded = Plan(), []
    for index, (given, view) in enumerate(prompts):
        with noting_index(index):
            encoded.append((backend.tokenize([given])[0], view))
    backend.check_prompts(encoded, windows)
    for index, (tokens, view) in enumerate(encoded):
        plan.add(index, tokens, view, windows)

    requests = list(plan.prefills())
    while requests:
        hides_bar = not progress or len(requests) < MIN_PROMPTS_FOR_BAR
        halves: list[Prefill] = []
        with contextlib.closing(backend.prefill(requests)) as results:
            for request in tqdm(requests, disable=hides_bar):
                with noting_index(request.indexes[0]):
                    if isinstance(rows := next(results), Logits):
                        plan.receive(request, rows)
                    elif len(request.indexes) > 1:
                        # The model may allow fewer one-token choices in a request than it got.
                        halves += request.halves()
                    else:
                        raise rows
            next(results, None)  # A data-parallel rank must keep stepping until all ranks are done.
        requests = halves
    return [plan.completed[index] for index in range(len(prompts))]


def score_each(
    backend: Backend, prompts: Iterable[tuple[Tokens, View]], windows: Windows | None = None
) -> Iterator[Logits | Refusal]:
    """Yields each prompt's rows, or its refusal. Only the prompts in flight are held in memory."""
    # For each request in flight: its prompt's plan, and whether it is that prompt's last window.
    sent: collections.deque[tuple[Plan, Prefill, bool]] = collections.deque()

    def requests() -> Iterator[Prefill]:
        for tokens, view in prompts:
            plan = Plan()
            plan.add(0, tokens, view, windows)
            for request in (own := list(plan.prefills())):
                sent.append((plan, request, request is own[-1]))
                yield request

    refusal = None
    with contextlib.closing(backend.prefill(requests())) as results:
        for rows in results:
            plan, request, is_last = sent.popleft()
            if isinstance(rows, Logits):
                plan.receive(request, rows)
            elif refusal is None:
                refusal = rows
            if is_last:
                yield plan.completed.pop(0) if refusal is None else refusal
                refusal = None
