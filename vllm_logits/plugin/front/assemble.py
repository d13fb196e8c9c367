"""In the front process: files arriving rows under their requests, and puts them on the outputs.

All state hangs on vLLM's own objects, so it goes when they do.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from vllm_logits.plugin import legacy
from vllm_logits.plugin.errors import refusal
from vllm_logits.plugin.front.results import GENERATED_ATTRIBUTES
from vllm_logits.plugin.front.rows import Rows
from vllm_logits.plugin.mailbox import Mailbox
from vllm_logits.plugin.packet import CARRIER, Packet
from vllm_logits.plugin.spec import PROMPT_PARTS, Spec, asks

logger = logging.getLogger("vllm.logits")


class Assembly:
    """One sequence's rows. With n > 1, all children see the first child's prompt rows."""

    def __init__(self, spec: Spec, is_delta: bool, elder: "Assembly | None") -> None:
        self.spec, self.is_delta = spec, is_delta
        self.rows = {part: Rows(spec, part) for part in spec.views}
        self.prompt: _Prompt = elder.prompt if elder else _Prompt(spec, self.rows)
        self.num_tokens = 0

    def problem(self, new_token_ids: list[int]) -> str | None:
        """Rows travel ahead of their tokens. If they are not here now, they never will be."""
        self.num_tokens += len(new_token_ids)
        for part, rows in self.rows.items():
            if part in PROMPT_PARTS:
                arrived = rows.complete
            else:
                arrived = rows.end == self.num_tokens and rows.ends_with(new_token_ids)
            if not arrived:
                return (
                    f"the engine sent tokens without their {part} rows. Check that vllm-logits "
                    "is installed, and allowed by VLLM_PLUGINS, wherever the workers run"
                )
        return None


class _Prompt:
    def __init__(self, spec: Spec, rows: dict[str, Rows]) -> None:
        self._rows = rows.get("prompt")
        self._legacy_rows = rows[spec.legacy_part] if spec.legacy_part else None
        self._legacy_table: Any = None
        self._streamed = spec.stream_prompt
        self._sent = False

    def send_early(self, state: Any) -> None:
        """For a stream over HTTP: hands over the rows so far, in an output of their own."""
        if self._streamed and self._rows is not None and self._rows.end > self._rows.first:
            from vllm.outputs import RequestOutput

            output = RequestOutput(state.external_req_id, None, None, None, [], finished=False)
            output.prompt_logits, self._sent = self._rows.take(), True
            state.queue.put(output)

    def attach(self, output: Any, is_delta: bool) -> None:
        """Whole, and so only once prefill is done; a request aborted sooner gets what there is."""
        if self._rows is None or self._sent or not (self._rows.complete or output.finished):
            return
        output.prompt_logits = self._rows.read()
        self._sent = is_delta

    def attach_legacy(self, output: Any) -> None:
        if self._legacy_rows is None or not self._legacy_rows.complete:
            return
        if (entry := legacy.first_entry(output.prompt_logprobs)) is not None:
            if self._legacy_table is None:
                dense = self._legacy_rows.read().arrays()["dense"]
                self._legacy_table = legacy.table(dense, entry.logprob)
            entry.logprob = self._legacy_table


def add_request(
    add: Callable[..., None], processor: Any, request: Any, *args: Any, **kw: Any
) -> None:
    params = request.sampling_params
    if (spec := Spec.read(params)) is None and asks(params):
        raise refusal("logits cannot be had for a ready-made EngineCoreRequest. Pass the prompt.")
    add(processor, request, *args, **kw)
    if spec is not None:
        if not hasattr(processor, "_logits_mailbox"):
            processor._logits_mailbox = Mailbox()
        dataclasses.replace(spec, mailbox=processor._logits_mailbox.address).stamp(params)
        states = processor.request_states
        state = states[request.request_id]
        # Children are added in order. Their parent could not hold the rows: after an abort, vLLM
        # may keep it for ever.
        siblings = state.parent_req.child_requests if state.request_index else ()
        elder = next(filter(None, map(_assembly, map(states.get, siblings))), None)
        state._logits = Assembly(spec, params.output_kind.name == "DELTA", elder)


def process_outputs(
    process: Callable[..., Any],
    processor: Any,
    engine_core_outputs: list[Any],
    *args: Any,
    **kw: Any,
) -> Any:
    """Takes out our carriers. An exception here would end every request, so none is raised."""
    states, stock = processor.request_states, []
    failures: dict[str, str] = {}
    for output in engine_core_outputs:
        if output.request_id == CARRIER:
            failures |= _receive(output, processor)
            continue
        stock.append(output)
        assembly = _assembly(states.get(output.request_id))
        if assembly and output.new_token_ids and (cause := assembly.problem(output.new_token_ids)):
            failures.setdefault(output.request_id, cause)
    # vLLM ends a request at its first error, and ignores its later outputs.
    errors = [_fail(id_, cause) for id_, cause in failures.items() if id_ in states]
    result = process(processor, errors + stock, *args, **kw)
    result.reqs_to_abort += failures
    return result


def attach_generated(new_completion: Callable[..., Any], state: Any, *args: Any, **kw: Any) -> Any:
    """`token_ids` is final here: past stop strings, `stream_interval` and aborts."""
    completion = new_completion(state, *args, **kw)
    if (assembly := _assembly(state)) is not None:
        # vLLM's list would go on growing after this output is handed over.
        completion.token_ids = list(completion.token_ids)
        for part, name in GENERATED_ATTRIBUTES.items():
            if (rows := assembly.rows.get(part)) is not None:
                get = rows.take if assembly.is_delta else rows.read
                setattr(completion, name, get(len(completion.token_ids)))
    return completion


def attach_prompt(make_output: Callable[..., Any], state: Any, *args: Any, **kw: Any) -> Any:
    output = make_output(state, *args, **kw)
    if output is not None and (assembly := _assembly(state)) is not None:
        assembly.prompt.attach_legacy(output)
        assembly.prompt.attach(output, assembly.is_delta)
    return output


def _assembly(state: Any) -> Assembly | None:
    return getattr(state, "_logits", None)


def _receive(carrier: Any, processor: Any) -> dict[str, str]:
    """Returns the requests that failed, with the cause."""
    header, buffer = carrier.kv_transfer_params, carrier.routed_experts
    if "cause" in header:
        return {header["request_id"]: header["cause"]}
    if buffer is None:
        try:
            buffer = processor._logits_mailbox.collect(header["ticket"])
        except OSError as error:
            cause = f"its rows could not be opened ({error}). Check `ulimit -n` and free memory"
            return {request_id: cause for request_id, *_ in header["spans"]}
    packet = Packet.from_header(header, buffer)
    states, arrays, failures = processor.request_states, packet.arrays(), {}
    for span in packet.spans:
        if (assembly := _assembly(state := states.get(span.request_id))) is not None:
            try:
                assembly.rows[span.part].put(packet, arrays, span)
                assembly.prompt.send_early(state)
            except (LookupError, MemoryError) as error:
                failures[span.request_id] = f"{type(error).__name__}: {error}"
    return failures


def _fail(request_id: str, cause: str) -> Any:
    """`AsyncLLM` raises the error. `LLM` returns the other results, and this as the stop reason."""
    from vllm.outputs import RequestError
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    message = f"This request could not be given its logits: {cause}."
    logger.error("Request %s: %s", request_id, message)
    return EngineCoreOutput(
        request_id,
        [],
        finish_reason=FinishReason.ERROR,
        stop_reason=message,
        error=RequestError("logits_error", message),
    )
