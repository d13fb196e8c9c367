"""On a device or a vLLM that we have not tested, runs `probe` before any rows are served.

The first request that asks for logits waits for it. A mismatch refuses that one and all later ones.
"""

import asyncio
import logging
import uuid
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

from vllm_logits.checks import OptionError
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.errors import NO_PROCESSED_ROWS
from vllm_logits.plugin.frontend import probe
from vllm_logits.plugin.frontend.admit import asks, refusing, unclaimed_field
from vllm_logits.request.settings import Settings

logger = logging.getLogger("vllm.logits")

# On an engine: absent until it is checked, and then the mismatch, or None.
_VERDICT = "_logits_mismatch"
_is_probing: ContextVar[bool] = ContextVar("is_probing", default=False)


def is_tested() -> bool:
    from vllm.platforms import current_platform

    is_fallback = type(current_platform).__module__.startswith("vllm_logits.")
    return is_fallback and versions.is_tested()


def before_call(
    add: Callable[..., Any], llm: Any, prompts: Any, params: Sequence[Any], *args: Any, **kw: Any
) -> Any:
    """`LLM` checks before it starts any of a call's prompts, so a refusal leaves nothing behind."""
    if _is_due(llm.llm_engine, params):
        with refusing(None, []):
            _check(llm.llm_engine)
    return add(llm, prompts, params, *args, **kw)


def before_request(
    add: Callable[..., Any],
    engine: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kw: Any,
) -> Any:
    if _is_due(engine, [params]):
        with refusing(engine.renderer, [prompt]):
            _check(engine)
    return add(engine, request_id, prompt, params, *args, **kw)


async def before_async_request(
    add: Callable[..., Any],
    engine: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kw: Any,
) -> Any:
    if _is_due(engine, [params]):
        with refusing(engine.renderer, [prompt]):
            if _VERDICT not in vars(engine):
                # One for all that arrive meanwhile, which outlives any of them that is cancelled.
                if (task := vars(engine).get("_logits_probe")) is None or task.done():
                    task = engine._logits_probe = asyncio.create_task(_probe_async(engine))
                await asyncio.shield(task)
            _refuse_on_mismatch(engine)
    return await add(engine, request_id, prompt, params, *args, **kw)


def _is_due(engine: Any, params: Sequence[Any]) -> bool:
    has_passed = vars(engine).get(_VERDICT, "") is None
    return not has_passed and any(map(asks, params)) and not _is_probing.get()


def _check(engine: Any) -> None:
    if _VERDICT not in vars(engine) and (requests := _requests(engine)):
        if engine.is_sleeping():
            raise OptionError(
                "logits",
                "is checked with short requests first, which a sleeping engine cannot run. Wake "
                "it, or ask for some logits before it sleeps.",
            )
        token, others = _is_probing.set(True), list[Any]()
        try:
            _judge(engine, [_run(engine, request, others) for request in requests])
        finally:
            _is_probing.reset(token)
            _return_at_next_step(engine, others)
    _refuse_on_mismatch(engine)


def _run(engine: Any, request: probe.Request, others: list[Any]) -> Any:
    engine.add_request(name := _new_id(), *request)
    finished = None
    try:
        while finished is None:
            for output in engine.step():
                if output.request_id != name:
                    others.append(output)
                elif output.finished:
                    finished = output
        return finished
    except KeyboardInterrupt:  # or its output would come with a later call's
        engine.abort_request([name])
        raise


def _return_at_next_step(engine: Any, outputs: list[Any]) -> None:
    """Those of the requests that were running while we stepped the engine."""

    def step() -> list[Any]:
        del engine.step, engine.has_unfinished_requests
        return outputs

    if outputs:
        engine.step, engine.has_unfinished_requests = step, lambda: True


async def _probe_async(engine: Any) -> None:
    _is_probing.set(True)  # like the next line, for this task alone
    unclaimed_field.set(None)
    outputs = []
    for request in _requests(engine):
        try:
            outputs.append([each async for each in engine.generate(*request, _new_id())][-1])
        except Exception as error:
            if NO_PROCESSED_ROWS not in f"{error} {error.__cause__}":
                raise
    if outputs:
        _judge(engine, outputs)


def _requests(engine: Any) -> list[probe.Request]:
    """Empty, with a verdict, if there is nothing to check or no way to."""
    config, requests = engine.vllm_config, []
    if not is_tested() and Settings.of(config).allowed_views:
        # Data-parallel ranks under torchrun must step together, and only this one may be asking.
        steps_alone = getattr(engine, "dp_group", None) is None
        if steps_alone and not config.model_config.is_encoder_decoder:
            requests = list(takewhile(lambda x: _is_accepted(engine, *x), probe.requests(config)))
        if not requests:
            logger.warning("Logits cannot be checked on this engine. Run vllm-logits doctor MODEL.")
    if not requests:
        vars(engine)[_VERDICT] = None
    return requests


def _is_accepted(engine: Any, prompt: Any, params: Any) -> bool:
    """Some of vLLM's modes allow only certain sampling options."""
    try:
        engine.input_processor.process_inputs(_new_id(), prompt, params, ("generate",))
    except Exception:
        return False
    return True


def _judge(engine: Any, outputs: list[Any]) -> None:
    """A request that did not finish decides nothing, and is tried again for the next one."""
    # A model that shows no processed rows says so to each request for them, and serves the others.
    outputs = [x for x in outputs if NO_PROCESSED_ROWS not in str(x.outputs[0].stop_reason)]
    for choice in (output.outputs[0] for output in outputs):
        if choice.finish_reason != "length":
            cause = choice.stop_reason or choice.finish_reason
            raise OptionError("logits", f"could not be checked on this engine. {cause}")
    cause = vars(engine)[_VERDICT] = probe.mismatch(outputs, engine.vllm_config.model_config)
    if cause is None:
        logger.info("Logits agree with vLLM's own log-probabilities on this engine.")
    else:
        logger.error("Requests for logits will be refused: %s.", cause)


def _refuse_on_mismatch(engine: Any) -> None:
    if cause := vars(engine)[_VERDICT]:
        raise OptionError(
            "logits",
            f"is refused on this engine, which failed its check: {cause}. Other requests are not "
            f"affected. Use vLLM {versions.SUPPORTED}, and report what `make test-gpu` writes.",
        )


def _new_id() -> str:
    return f"vllm-logits-check-{uuid.uuid4().hex}"
