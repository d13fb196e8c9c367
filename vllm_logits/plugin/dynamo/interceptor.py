"""Admits one request for logits in a Dynamo worker, and holds its rows until a chunk can take them.

A payload is what we put in a chunk's `engine_data`. For a reply that is not streamed, the front end
keeps only that of the last chunk, and a worker is not told which kind of reply it is serving. So
all rows go with the last chunk, unless the logits options have `"stream": true`.
"""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import orjson
from msgspec.structs import replace

from vllm_logits.checks import OptionError, refuse
from vllm_logits.logits import Logits
from vllm_logits.memory import format_bytes
from vllm_logits.plugin.frontend import admit
from vllm_logits.plugin.serving import access, limits
from vllm_logits.plugin.serving.encoding import encode_chunk, generated_fields
from vllm_logits.protocol import nvext
from vllm_logits.request import cost
from vllm_logits.request.options import LogitsParams, parse_params
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import Spec

_MESSAGE_LIMIT, _DEFAULT_MESSAGE_BYTES = "DYN_TCP_MAX_MESSAGE_SIZE", 32 << 20
_SPARE_BYTES = 1 << 20  # A message also holds the KV connector's state and Dynamo's own fields.
UNTRUSTED_ADVICE = (
    "Dynamo has no API key, and none of its callers counts as local. Start its workers with "
    f"{access.SET_VIEWS}, or use vllm serve with --api-key."
)


@dataclass
class _Unsent:
    """Holds a choice's tokens and rows that are yet to be sent. `start` counts those sent."""

    start: int = 0
    token_ids: list[int] = field(default_factory=list)
    rows: dict[str, list[Logits]] = field(default_factory=lambda: defaultdict(list))
    finish_reason: str | None = None


class DynamoInterceptor:
    """Sees one request go to the engine, and collects its rows. `given` is its logits options.
    The caller closes `cleanup` when the request ends, which releases the memory reserved for it.
    """

    def __init__(self, handler: Any, request: Any, given: Any, is_prefill: bool = False) -> None:
        self._config, self._request = handler.engine_client.vllm_config, request
        self._options, streams = _read_options(given)
        # The front end's parsers drop the chunks that they hold back, with their `engine_data`.
        parses = handler.config.dyn_tool_call_parser or handler.config.dyn_reasoning_parser
        self._streams, self._is_prefill = streams and not parses, is_prefill
        self._encoding = self._options.encoding or "base64"
        self._choices: dict[int, _Unsent] = defaultdict(_Unsent)
        self._prompt: dict[str, Any] | None = None  # The prompt's ids and rows wait here.
        self._rows_of_prefill: Any = None  # The prefill worker has already encoded these.
        self._unfinished: set[int] = set()
        self.cleanup, self.is_admitted = contextlib.ExitStack(), False

    def admit(self, prompt: Any, params: Any) -> Any:
        """Checks the request, and returns the sampling params to run it with. A prefill worker also
        checks the views of generated tokens, though it is told to generate only one.
        """
        if self._options.prompt is not None and prompt.get("multi_modal_data"):
            raise OptionError(
                "logits.prompt",
                "is not available with images or other media through Dynamo. Ask for output "
                "instead, or use vllm serve.",
            )
        if not self._is_prefill and params.output_kind.name != "DELTA":
            raise OptionError(
                "logits",
                f"needs a worker that reads its engine's outputs as DELTA, and this one reads them "
                f"as {params.output_kind.name}. Use Dynamo 1.6.1.",
            )
        check = functools.partial(access.check_untrusted, advice=UNTRUSTED_ADVICE)
        maker = admit.SpecMaker(self._config, check_caller=check)
        spec = maker.make(params, admit.prompt_length(prompt), self._options)
        self._pass_on_stop_conditions(params)
        settings = Settings.of(self._config)
        on_the_wire = replace(spec, destination="stream") if self._streams else spec
        size = limits.check_reply_size([(on_the_wire, params.n)], settings, self._encoding)
        if self._is_prefill:
            spec = _only(spec, of_prompt=True)
            self._check_handover(spec)
        elif (prefilled := self._request.get("prefill_result")) is not None:
            spec = _only(spec, of_prompt=False)
            self._take_prefill_rows(prefilled)
        limits.check_host_memory([(spec, params.n)], self._config)
        limits.BUDGET.reserve(size, settings, self.cleanup)
        self._unfinished, self.is_admitted = set(range(params.n)), True
        return admit.with_spec(params, spec) if spec.parts else params

    async def follow(self, outputs: Any) -> AsyncGenerator[Any]:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                self._record(output)
                yield output

    async def payload_for(self, index: int) -> dict[str, Any] | None:
        """Returns the payload for the next chunk of this choice, or None if the rows must wait."""
        if self._choices[index].finish_reason is not None:
            self._unfinished.discard(index)
        if self._unfinished and not self._streams:
            return None
        indexes = [index] if self._streams else sorted(self._choices)
        prompt, self._prompt = self._prompt or {}, {}
        payload = await self._encoded(prompt | {"choices": list(map(self._take, indexes))})
        if prompt and self._rows_of_prefill is not None:
            payload["prompt_logits"] = self._rows_of_prefill
        return payload

    async def handover(self) -> dict[str, Any]:
        """Returns the prompt's rows, as a prefill worker hands them to the decode worker."""
        # Dynamo would not tell the decode worker of an abort, so the request must fail here.
        if any(choice.finish_reason == "abort" for choice in self._choices.values()):
            message = "The prefill worker aborted the request, as it does to pause. Try again."
            raise limits.Refused(message, HTTPStatus.SERVICE_UNAVAILABLE, "busy")
        return await self._encoded({"prompt_logits": (self._prompt or {}).get("prompt_logits")})

    def _record(self, output: Any) -> None:
        if self._prompt is None:
            self._prompt = {"prompt_token_ids": output.prompt_token_ids}
        if output.prompt_logits is not None:
            self._prompt["prompt_logits"] = output.prompt_logits
        for completion in output.outputs:
            unsent = self._choices[completion.index]
            unsent.token_ids += completion.token_ids
            unsent.finish_reason = completion.finish_reason
            for name, rows in generated_fields(completion).items():
                unsent.rows[name].append(rows)

    def _take(self, index: int) -> dict[str, Any]:
        """Returns this choice's unsent tokens and rows, and counts them as sent."""
        unsent = self._choices[index]
        self._choices[index] = _Unsent(unsent.start + len(unsent.token_ids))
        rows = {name: Logits.concat(pieces) for name, pieces in unsent.rows.items()}
        facts = {"start": unsent.start, "finish_reason": unsent.finish_reason}
        return {"index": index, "token_ids": unsent.token_ids} | facts | rows

    async def _encoded(self, payload: dict[str, Any]) -> dict[str, Any]:
        return orjson.loads(await encode_chunk(payload, self._encoding))

    def _check_handover(self, spec: Spec) -> None:
        """Refuses prompt rows that would not fit in Dynamo's request to the decode worker."""
        limit = int(os.environ.get(_MESSAGE_LIMIT) or _DEFAULT_MESSAGE_BYTES)
        arrays, size = limits.wire_size([(spec, 1)], self._encoding, 1)
        if size and size + len(repr(self._request)) + _SPARE_BYTES > limit:
            raise cost.too_large(
                arrays,
                f"the prompt's rows would take {format_bytes(size)} on their way to the decode "
                f"worker, in a message that Dynamo limits to {format_bytes(limit)}",
                f"raise {_MESSAGE_LIMIT} in all Dynamo's processes",
            )

    def _take_prefill_rows(self, prefilled: dict[str, Any]) -> None:
        if self._options.prompt is None:
            return
        handed = (prefilled.get("disaggregated_params") or {}).get(nvext.KEY) or {}
        self._rows_of_prefill = handed.get("prompt_logits")
        if self._rows_of_prefill is None:
            worker = (self._request.get("routing") or {}).get("prefill_worker_id")
            raise limits.Refused(nvext.without_plugin("prefill", worker), HTTPStatus.BAD_GATEWAY)

    def _pass_on_stop_conditions(self, params: Any) -> None:
        """Gives the engine the stop conditions that Dynamo leaves to its front end. Otherwise the
        front end would end the stream before the last chunk, which carries the rows.
        """
        conditions = self._request["stop_conditions"]
        visible = conditions.get("stop_token_ids_visible") or ()
        params.stop_token_ids = [*(params.stop_token_ids or ()), *visible]
        if stop := conditions.get("stop"):
            if conditions.get("min_tokens"):
                raise OptionError(
                    "logits",
                    "is not available with both stop strings and min_tokens through Dynamo, which "
                    "applies them unlike vLLM. Leave one out.",
                )
            params.stop, params.detokenize = list(stop), True
            skips = self._request["output_options"].get("skip_special_tokens")
            params.skip_special_tokens = skips is not False
            params.spaces_between_special_tokens = False


def _read_options(given: Any) -> tuple[LogitsParams, bool]:
    """Returns the usual logits options, and `stream`, an option that only Dynamo workers take."""
    streams = given.pop("stream", False) if isinstance(given, dict) else False
    if not isinstance(streams, bool):
        refuse("logits.stream", "true or false", streams)
    options = parse_params(given)
    if options.encoding == "binary":
        raise OptionError("logits.encoding", "cannot be binary through Dynamo. Use base64 or json.")
    if options.in_prompt_logprobs:
        raise OptionError(
            "logits.in_prompt_logprobs",
            'is not available through Dynamo. Ask for {"prompt": {"dense": true}} instead.',
        )
    return options, streams


def _only(spec: Spec, of_prompt: bool) -> Spec:
    """Returns the spec with only its prompt parts, or with only its generated parts."""
    parts = {name: x for name, x in spec.parts.items() if (x.source == "prompt") == of_prompt}
    return replace(spec, parts=parts)
