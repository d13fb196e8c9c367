"""Scores on an engine in this process."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm_logits.dump.examples import Example, answered, scored
from vllm_logits.dump.items import BadRecord
from vllm_logits.dump.pipeline import Result
from vllm_logits.dump.task import Task
from vllm_logits.request.options import View
from vllm_logits.scoring.plan import Plan, Prefill
from vllm_logits.scoring.tokens import Tokens

# A prompt, and the arguments of its `SamplingParams`.
Request = tuple[list[int], dict[str, Any]]
# Yields each request's output, or the error with which the engine refused it, in order.
RunInOrder = Callable[[Iterable[Request]], Iterator[Any]]


def answer(run: RunInOrder, task: Task, examples: Iterable[Example]) -> Iterator[Result]:
    sent: collections.deque[Example] = collections.deque()

    def requests() -> Iterator[Request]:
        for example in examples:
            sent.append(example)
            options = task.sampling_of(example) | {"detokenize": "stop" in task.sampling}
            ask = {"logits": {"output": task.view_of(example)}}
            yield example.token_ids.tolist(), options | {"extra_args": ask}

    for output in run(requests()):
        example = sent.popleft()
        is_refused = isinstance(output, Exception)
        yield BadRecord(str(output)) if is_refused else answered(example, output.outputs[0])


def score(run: RunInOrder, task: Task, examples: Iterable[Example]) -> Iterator[Result]:
    sent: collections.deque[tuple[Example, Plan, Prefill, bool]] = collections.deque()

    def requests() -> Iterator[Request]:
        for example in examples:
            plan = Plan()
            plan.add(
                0, Tokens(example.token_ids, None), View(**task.view_of(example)), task.windows
            )
            for prefill in (windows := plan.finish()):
                sent.append((example, plan, prefill, prefill is windows[-1]))
                options = {"max_tokens": 1, "temperature": 0, "detokenize": False}
                ask = {"logits": {"prompt": prefill.view}}
                yield prefill.prompt.tolist(), options | {"extra_args": ask}

    refusal = None
    for output in run(requests()):
        example, plan, prefill, is_last = sent.popleft()
        if isinstance(output, Exception):
            refusal = BadRecord(str(output))
        else:
            plan.receive(prefill, output.prompt_logits)
        if is_last:
            yield refusal or scored(example, plan.completed.pop(0))
            refusal = None
