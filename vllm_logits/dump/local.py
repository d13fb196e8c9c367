"""Scores on an engine in this process."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from vllm_logits.dump.examples import Example, answered, scored
from vllm_logits.dump.readers.items import BadRecord, short_of_memory
from vllm_logits.dump.runners.pipeline import Result
from vllm_logits.dump.task import Task
from vllm_logits.protocol.errors import Code
from vllm_logits.request.options import View
from vllm_logits.scoring.plan import Plan, Prefill
from vllm_logits.scoring.running import Request, check_finished, request_of, run_in_order
from vllm_logits.tokens import Tokens


def answer(llm: Any, task: Task, examples: Iterable[Example]) -> Iterator[Result]:
    sent: collections.deque[Example] = collections.deque()

    def requests() -> Iterator[Request]:
        for example in examples:
            sent.append(example)
            options = task.sampling_of(example) | {"detokenize": "stop" in task.sampling}
            ask = {"logits": {"output": task.view_of(example)}}
            yield example.token_ids.tolist(), options | {"extra_args": ask}

    for output in run_in_order(llm, requests()):
        example = sent.popleft()
        yield _refusal(output, example) or answered(example, output.outputs[0])


def score(llm: Any, task: Task, examples: Iterable[Example]) -> Iterator[Result]:
    sent: collections.deque[tuple[Example, Plan, Prefill, bool]] = collections.deque()

    def requests() -> Iterator[Request]:
        for example in examples:
            plan = Plan()
            plan.add(0, Tokens(example.token_ids), View(**task.view_of(example)), task.windows)
            for prefill in (windows := plan.finish()):
                sent.append((example, plan, prefill, prefill is windows[-1]))
                yield request_of(prefill)

    refusal = None
    for output in run_in_order(llm, requests()):
        example, plan, prefill, is_last = sent.popleft()
        if (refusal := refusal or _refusal(output, example)) is None:
            plan.receive(prefill, output.prompt_logits)
        if is_last:
            yield refusal or scored(example, plan.completed.pop(0))
            refusal = None


def _refusal(output: Any, example: Example) -> BadRecord | None:
    """Raises a failure that is not the record's fault, so that the record is tried again."""
    if not isinstance(output, Exception):
        check_finished(output)
        return None
    if getattr(output, "code", None) == Code.SHORT_OF_MEMORY:
        raise short_of_memory(example.item, str(output))
    return BadRecord(str(output))
