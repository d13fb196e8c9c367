"""Steps the engine of an `LLM`, feeds it requests, and yields their outputs in order.

`LLM.generate` does not serve here. It holds all the outputs of a call at once. And after Ctrl-C it
leaves its requests in the engine, so that the next call takes their outputs for its own.
"""

import contextlib
import signal
import threading
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from vllm_logits.outputs import check_not_failed

# A request is a prompt's token ids and the arguments of its `SamplingParams`.
Request = tuple[list[int], dict[str, Any]]

_STEPS_AHEAD = 4  # The engine's queue holds work for this many steps.


def run_in_order(
    llm: Any, requests: Iterable[Request], read: Callable[[Any], Any], lora: Any
) -> Generator[Any]:
    """Yields `read(output)` for each request, or the error with which the engine refused it.

    A request is taken only once the engine has room for it. Closing the generator aborts the rest.
    """
    engine, remaining = llm.llm_engine, iter(requests)
    limits = engine.vllm_config.scheduler_config
    # This maps each request that has not been yielded to its number of tokens, oldest first.
    sizes: dict[str, int] = {}
    done: dict[str, Any] = {}
    tokens = 0
    try:
        while True:
            while len(sizes) < _STEPS_AHEAD * limits.max_num_seqs and (
                len(sizes) < 2 or tokens < _STEPS_AHEAD * limits.max_num_batched_tokens
            ):
                if (request := next(remaining, None)) is None:
                    break
                (token_ids, options), request_id = request, uuid.uuid4().hex
                # A request that generates runs for many steps, so only `max_num_seqs` limits those.
                sizes[request_id] = len(token_ids) if options["max_tokens"] == 1 else 0
                tokens += sizes[request_id]
                if (refusal := _add(llm, request_id, request, lora)) is not None:
                    done[request_id] = refusal
            # Under data parallelism, every rank must make this call and step until all are done.
            if engine.has_unfinished_requests():
                with _deferring_ctrl_c():
                    outputs = engine.step()
                done |= {x.request_id: x for x in outputs if x.request_id in sizes}
            elif not sizes:
                return
            while (oldest := next(iter(sizes), "")) in done:
                tokens -= sizes.pop(oldest)
                if not isinstance(output := done.pop(oldest), Exception):
                    check_not_failed(output.outputs, ("abort", "error"))
                    output = read(output)
                yield output
    finally:
        if unfinished := [request_id for request_id in sizes if request_id not in done]:
            with contextlib.suppress(Exception):  # The engine may be what has failed.
                engine.abort_request(unfinished)


def _add(llm: Any, request_id: str, request: Request, lora: Any) -> Exception | None:
    """Adds a request to the engine. Returns the error if the engine refuses it."""
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import RequestOutputKind

    token_ids, options = request
    try:
        params = SamplingParams(**options, output_kind=RequestOutputKind.FINAL_ONLY)
        [prompt] = llm.renderer.render_cmpl([{"prompt_token_ids": token_ids}])
        llm.llm_engine.add_request(request_id, prompt, params, lora_request=lora)
    except (ValueError, TypeError, VLLMValidationError) as error:
        return error
    return None


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """Lets a step end before Ctrl-C takes effect. A second Ctrl-C does not wait.

    vLLM enters a block in its prefix cache when it schedules it. A step that is cut short would
    leave blocks there that were never computed.
    """
    handler, caught = signal.getsignal(signal.SIGINT), list[Any]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def note(*arguments: Any) -> None:
        caught.append(arguments)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        handler(*caught[0])
