"""The wrappers around Dynamo's handlers: they find the ask, and put the answer into the chunks."""

import contextlib
import functools
import re
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any, NoReturn

import orjson

from vllm_logits.checks import OptionError
from vllm_logits.plugin.dynamo import questions
from vllm_logits.plugin.dynamo.exchange import Exchange
from vllm_logits.plugin.frontend.admit import unclaimed_field
from vllm_logits.plugin.serving.limits import Refused
from vllm_logits.protocol import nvext
from vllm_logits.protocol.errors import FAILED_IN_ENGINE, code_in

Chunks = AsyncGenerator[dict[str, Any], None]

# The front end makes a request of each prompt in a list, and appends its index to the id.
_OF_A_LIST = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}-\d+", re.IGNORECASE)
_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


def decode(
    generate: Callable[..., Chunks], handler: Any, request: Any, context: Any, request_id: str
) -> Chunks:
    """Also the handler of a worker that does both prefill and decoding."""
    return _serve(_decode, generate, handler, request, context, request_id)


def prefill(
    generate: Callable[..., Chunks], handler: Any, request: Any, context: Any, request_id: str
) -> Chunks:
    return _serve(_prefill, generate, handler, request, context, request_id)


def by_text(
    generate: Callable[..., Chunks], handler: Any, request: Any, context: Any, request_id: str
) -> Chunks:
    if annotations(request):
        return refusing(
            "logits is not available from a worker with --use-vllm-tokenizer, whose replies have "
            "no engine_data. Start the worker without it."
        )
    return generate(handler, request, context, request_id)


def tee(
    generate: Callable[..., Any], engine: Any, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around `AsyncLLM.generate`. The first call that a handler makes is that of its request."""
    if (exchange := _exchange.get()) is None:
        return generate(engine, prompt, params, *args, **kwargs)
    _exchange.set(None)
    return exchange.follow(
        generate(engine, prompt, exchange.admit(prompt, params), *args, **kwargs)
    )


def annotations(request: Any) -> list[str]:
    """The request's asks. With --use-vllm-tokenizer, a worker gets the body as it was sent."""
    if not isinstance(request, Mapping):
        return []
    given = request.get("annotations") or (request.get("nvext") or {}).get("annotations") or ()
    return [each for each in given if each.startswith(nvext.PREFIX)]


async def refusing(message: str) -> Chunks:
    _refuse(message)
    yield


def _serve(
    role: Callable[..., Chunks],
    generate: Callable[..., Chunks],
    handler: Any,
    request: Any,
    context: Any,
    request_id: str,
) -> Chunks:
    unclaimed_field.set(lambda: False)  # as in `vllm serve`, a client's `extra_args` cannot ask
    run = functools.partial(generate, handler, request, context, request_id)
    if not annotations(request):
        return run()

    async def chunks() -> Chunks:
        with _reporting():
            given = _read(request, request_id)
            async with contextlib.aclosing(role(run, handler, request, given)) as own:
                async for chunk in own:
                    yield chunk

    return chunks()


async def _decode(run: Callable[[], Chunks], handler: Any, request: Any, given: Any) -> Chunks:
    if questions.is_one(given):
        answer = await questions.answer(handler, request, given)
        yield _with({"index": 0, "token_ids": [], "finish_reason": "stop"}, "engine_data", answer)
        return
    with Exchange(handler, request, given) as exchange:
        _exchange.set(exchange)
        try:
            async with contextlib.aclosing(run()) as chunks:
                async for chunk in chunks:
                    # Dynamo's own refusals come before that, as a chunk without an index.
                    if exchange.is_admitted and (piece := await exchange.piece_for(chunk["index"])):
                        _with(chunk, "engine_data", piece)
                    yield chunk
        except (Refused, OptionError):
            if not exchange.is_admitted:
                await _release_prefill(handler, request)
            raise


async def _prefill(run: Callable[[], Chunks], handler: Any, request: Any, given: Any) -> Chunks:
    """The front end gives the decode worker what the first chunk has in `disaggregated_params`."""
    if questions.is_one(given):
        yield _with({"token_ids": [0]}, "disaggregated_params", {})
        return
    with Exchange(handler, request, given, is_prefill=True) as exchange:
        _exchange.set(exchange)
        chunks = [chunk async for chunk in run()]  # a token for each choice
        if chunks:
            _with(chunks[0], "disaggregated_params", await exchange.handover())
        for chunk in chunks:
            yield chunk


async def _release_prefill(handler: Any, request: Any) -> None:
    """Or the prefill worker would keep the prompt's KV cache for us until its lease ends."""
    handed = (request.get("prefill_result") or {}).get("disaggregated_params") or {}
    if (state := handed.get("kv_transfer_params") or {}).get("do_remote_prefill"):
        rank = handler._to_local_dp_rank((request.get("routing") or {}).get("dp_rank"))
        await handler.engine_client.notify_kv_transfer_request_rejected(
            uuid.uuid4().hex, state, data_parallel_rank=rank
        )


def _read(request: Any, request_id: str) -> Any:
    from dynamo.vllm.handlers import _nvext_extra_field_requested

    [text, *others] = annotations(request)
    if others:
        raise OptionError("logits", "is in nvext.annotations more than once. Merge them.")
    if not _nvext_extra_field_requested(request, "engine_data"):
        raise OptionError(
            "logits", 'comes back in nvext.engine_data. Add "engine_data" to nvext.extra_fields.'
        )
    if _OF_A_LIST.fullmatch(request_id):
        raise OptionError(
            "logits",
            "cannot be had for a list of prompts through Dynamo, which would keep the rows of only "
            "one. Send each prompt in a request of its own.",
        )
    # Dynamo may move a request of one choice to another worker, which cannot tell that it did.
    is_movable = (request["sampling_options"].get("n") or 1) == 1
    if is_movable and not _nvext_extra_field_requested(request, "completion_token_ids"):
        raise OptionError(
            "logits",
            'needs "completion_token_ids" in nvext.extra_fields, unless n is above 1. Only those '
            "ids show whether rows were lost with a worker.",
        )
    try:
        return orjson.loads(text.removeprefix(nvext.PREFIX))
    except orjson.JSONDecodeError as error:
        example = nvext.PREFIX + '{"prompt": {"top_k": 5}}'
        raise OptionError("logits", f"is not JSON ({error}). Write it as {example}.") from None


def _with(chunk: dict[str, Any], field: str, ours: dict[str, Any]) -> dict[str, Any]:
    own = {nvext.KEY: {"format_version": nvext.FORMAT_VERSION} | ours}
    chunk[field] = (chunk.get(field) or {}) | own
    return chunk


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    from vllm.exceptions import GenerationError, VLLMValidationError

    try:
        yield
    except Refused as error:
        _refuse(str(error), error.status)
    except (OptionError, VLLMValidationError) as error:
        _refuse(str(error))
    except GenerationError as error:
        if code_in(str(error)) not in FAILED_IN_ENGINE:
            raise
        _refuse(str(error), HTTPStatus.INTERNAL_SERVER_ERROR)


def _refuse(message: str, status: int = HTTPStatus.BAD_REQUEST) -> NoReturn:
    """The front end would drop the text of any other exception."""
    from dynamo.llm.exceptions import InvalidArgument

    raise InvalidArgument(nvext.with_status(message, status)) from None
