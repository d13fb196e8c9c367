"""Runs the requests of `probe.py` before serving any rows, on a device or vLLM that is untested.

The first request for logits waits for the check. After a mismatch, it and all later ones fail.
An engine that offers layers also learns then, from its workers, whether the model allows a lens.
"""

import asyncio
import uuid
from collections.abc import Sequence
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

from vllm_logits.checks import OptionError
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.errors import logger
from vllm_logits.plugin.frontend import probe
from vllm_logits.plugin.frontend.admit import refusing, unhandled_field, wants_logits
from vllm_logits.protocol.errors import Code, code_in
from vllm_logits.protocol.worker_rpc import HEAD_METHOD
from vllm_logits.request.settings import Settings

# An engine gets this attribute once it is checked. It describes the mismatch, or is None.
_VERDICT = "_logits_mismatch"
_LENS_QUERY: dict[str, Any] = {"method": HEAD_METHOD, "args": ("lens problem",)}
_is_probing: ContextVar[bool] = ContextVar("is_probing", default=False)


def is_tested() -> bool:
    from vllm.platforms import current_platform

    is_fallback = type(current_platform).__module__.startswith("vllm_logits.")
    return is_fallback and versions.is_tested()


def before_call(
    add: Original, llm: Any, prompts: Any, params: Sequence[Any], *args: Any, **kw: Any
) -> Any:
    """Checks before `LLM` starts any of a call's prompts, so that a refusal leaves none running."""
    if _is_due(llm.llm_engine, params):
        with refusing(None, []):
            _check(llm.llm_engine)
    return add(llm, prompts, params, *args, **kw)


def before_request(
    add: Original, engine: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kw: Any
) -> Any:
    if _is_due(engine, [params]):
        with refusing(engine.renderer, [prompt]):
            _check(engine)
    return add(engine, request_id, prompt, params, *args, **kw)


async def before_async_request(
    add: Original, engine: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kw: Any
) -> Any:
    if _is_due(engine, [params]):
        with refusing(engine.renderer, [prompt]):
            if _VERDICT not in vars(engine):
                # Concurrent requests share one task, which survives if any of them is cancelled.
                if (task := vars(engine).get("_logits_probe")) is None or task.done():
                    task = engine._logits_probe = asyncio.create_task(_probe_async(engine))
                await asyncio.shield(task)
            _refuse_on_mismatch(engine)
    return await add(engine, request_id, prompt, params, *args, **kw)


def _is_due(engine: Any, params: Sequence[Any]) -> bool:
    has_passed = vars(engine).get(_VERDICT, "") is None
    return not has_passed and any(map(wants_logits, params)) and not _is_probing.get()


def _check(engine: Any) -> None:
    if _VERDICT not in vars(engine) and Settings.of(engine.vllm_config).layers:
        _record_lens_problem(engine, engine.collective_rpc(**_LENS_QUERY))
    if _VERDICT not in vars(engine) and (requests := _requests(engine)):
        if engine.is_sleeping():
            raise OptionError(
                "logits",
                "is checked with short requests first, which a sleeping engine cannot run. Wake "
                "it, or ask for some logits before it sleeps.",
            )
        token, others = _is_probing.set(True), list[Any]()
        try:
            _record_verdict(engine, [_run(engine, request, others) for request in requests])
        finally:
            _is_probing.reset(token)
            _return_at_next_step(engine, others)
    _refuse_on_mismatch(engine)


def _run(engine: Any, request: probe.ProbeRequest, others: list[Any]) -> Any:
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
    except KeyboardInterrupt:  # Without the abort, a later call would get this request's output.
        engine.abort_request([name])
        raise


def _return_at_next_step(engine: Any, outputs: list[Any]) -> None:
    """Makes the next `engine.step()` return the users' outputs that our own steps produced."""

    def step() -> list[Any]:
        del engine.step, engine.has_unfinished_requests
        return outputs

    if outputs:
        engine.step, engine.has_unfinished_requests = step, lambda: True


async def _probe_async(engine: Any) -> None:
    _is_probing.set(True)  # Both context variables change for this task only.
    unhandled_field.set(None)
    if Settings.of(engine.vllm_config).layers:
        _record_lens_problem(engine, await engine.collective_rpc(**_LENS_QUERY))
    outputs = []
    for request in _requests(engine):
        try:
            outputs.append([each async for each in engine.generate(*request, _new_id())][-1])
        except Exception as error:
            if code_in(f"{error} {error.__cause__}") is not Code.NO_PROCESSED_ROWS:
                raise
    if outputs:
        _record_verdict(engine, outputs)


def _requests(engine: Any) -> list[probe.ProbeRequest]:
    """Returns the probe requests. If none are needed or possible, it marks the engine as passed."""
    config, requests = engine.vllm_config, []
    if not is_tested() and Settings.of(config).allowed_views:
        # Data-parallel ranks under torchrun must step together, so one cannot run probes alone.
        steps_alone = getattr(engine, "dp_group", None) is None
        if steps_alone and not config.model_config.is_encoder_decoder:
            requests = list(takewhile(lambda x: _is_accepted(engine, *x), probe.requests(config)))
        if not requests:
            logger.warning("Logits cannot be checked on this engine. Run vllm-logits doctor MODEL.")
    if not requests:
        vars(engine)[_VERDICT] = None
    return requests


def _is_accepted(engine: Any, prompt: Any, params: Any) -> bool:
    """Returns whether vLLM admits the request. Some modes allow only certain sampling options."""
    try:
        engine.input_processor.process_inputs(_new_id(), prompt, params, ("generate",))
    except Exception:
        return False
    return True


def _record_verdict(engine: Any, outputs: list[Any]) -> None:
    """Records the verdict. If a probe did not finish, it raises, and the next request retries."""
    # A model that cannot give processed rows may still pass, and then serves the other parts.
    outputs = [
        x for x in outputs if code_in(str(x.outputs[0].stop_reason)) is not Code.NO_PROCESSED_ROWS
    ]
    for choice in (output.outputs[0] for output in outputs):
        if choice.finish_reason != "length":
            cause = choice.stop_reason or choice.finish_reason
            raise OptionError("logits", f"could not be checked on this engine. {cause}")
    cause = vars(engine)[_VERDICT] = probe.mismatch(outputs, engine.vllm_config.model_config)
    if cause is None:
        logger.info("Logits agree with vLLM's own log-probabilities on this engine.")
    else:
        logger.error("Requests for logits will be refused: %s.", cause)


def _record_lens_problem(engine: Any, answers: list[str | None]) -> None:
    engine.input_processor._logits_lens_problem = next(filter(None, answers), None)


def _refuse_on_mismatch(engine: Any) -> None:
    if cause := vars(engine)[_VERDICT]:
        raise OptionError(
            "logits",
            f"is refused on this engine, which failed its check: {cause}. Other requests are not "
            f"affected. Use vLLM {versions.SUPPORTED}, and report what `make test-gpu` writes.",
        )


def _new_id() -> str:
    return f"vllm-logits-check-{uuid.uuid4().hex}"
