"""Collects arriving rows for their requests, and attaches them to vLLM's outputs.

All state is stored on vLLM's own request objects, so it is freed with them.
"""

from typing import Any

from vllm_logits.arrays import AGGREGATES
from vllm_logits.outputs import GENERATED
from vllm_logits.plugin import legacy
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.errors import failure, logger, refusal
from vllm_logits.plugin.frontend.admit import wants_logits
from vllm_logits.plugin.frontend.row_buffer import RowBuffer
from vllm_logits.plugin.ipc import carrier
from vllm_logits.plugin.ipc.carrier import Failures
from vllm_logits.plugin.ipc.packet import Packet
from vllm_logits.request.columns import columns
from vllm_logits.request.spec import Spec


class SequenceRows:
    """All the rows of one sequence. With n > 1, all choices share the first one's prompt rows.

    Attributes:
        is_raw: Whether the rows are for an unstreamed HTTP reply, which needs bytes, not tensors.
    """

    def __init__(self, spec: Spec, output_kind: str, sibling: "SequenceRows | None") -> None:
        self.is_delta, self.is_raw = output_kind == "DELTA", spec.destination == "reply"
        prompt = spec.parts.get("prompt")
        # A prompt with an aggregate, such as `pooled`, is sent whole rather than step by step.
        streams = spec.destination == "stream" and not (
            prompt and AGGREGATES.keys() & columns(prompt.view.wanted, prompt.head)
        )
        streamed = {"prompt": streams} | dict.fromkeys(GENERATED, self.is_delta)
        self.parts = {
            name: RowBuffer(part, streamed.get(name, False), output_kind == "FINAL_ONLY")
            for name, part in spec.parts.items()
        }
        self.prompt: _PromptRows = (
            sibling.prompt if sibling else _PromptRows(spec, self.parts, streams)
        )
        self._spec = spec
        self._head_id: str | None = None
        self._num_tokens = 0

    def check_head_id(self, part: str, head_id: str) -> None:
        """Raises unless all the hidden states of the sequence belong to the same LM head."""
        if self._spec.parts[part].view.wanted.hidden:
            if self._head_id not in (None, head_id):
                raise ValueError(
                    "the head's weights changed while its hidden states were collected"
                )
            self._head_id = head_id

    def check_new_tokens(self, count: int) -> str | None:
        """Returns a failure message if rows are missing. They never arrive after their tokens."""
        self._num_tokens += count
        for name, rows in self.parts.items():
            if not (rows.end == self._num_tokens if rows.is_generated else rows.complete):
                return failure(
                    f"the engine sent tokens without their {name} rows. Check that vllm-logits "
                    "is installed, and allowed by VLLM_PLUGINS, wherever the workers run"
                )
        return None


class _PromptRows:
    def __init__(self, spec: Spec, parts: dict[str, RowBuffer], is_streamed: bool) -> None:
        self._parts, self._rows = parts, parts.get("prompt")
        self._table = legacy.LegacyTable.of(spec)
        self._is_streamed, self._is_sent = is_streamed, False

    def on_new_rows(self, state: Any) -> None:
        """Sends the new rows to an HTTP stream at once, in an output that has no completions."""
        # The legacy table is allocated here, where running out of memory fails only this request.
        table = self._table
        if table and table.values is None and (rows := self._parts[table.part_name]).complete:
            table.fill(rows.read().arrays()["dense"])
        if self._is_streamed and self._rows is not None and self._rows.end > self._rows.first:
            from vllm.outputs import RequestOutput

            output = RequestOutput(state.external_req_id, None, None, None, [], finished=False)
            output.prompt_logits, self._is_sent = self._rows.take(), True
            state.queue.put(output)

    def attach(self, output: Any, is_delta: bool, is_raw: bool) -> None:
        """Attaches the rows once all have arrived. An aborted request gets those that have."""
        rows = self._rows
        if rows is not None and not self._is_sent and (rows.complete or output.finished):
            output.prompt_logits = rows.read_raw() if is_raw else rows.read()
            self._is_sent = is_delta
        if self._table is not None:
            self._table.attach(output)


def add_request(add: Original, processor: Any, request: Any, *args: Any, **kw: Any) -> None:
    params = request.sampling_params
    if (spec := Spec.read(params)) is None and wants_logits(params):
        raise refusal("logits cannot be had for a ready-made EngineCoreRequest. Pass the prompt.")
    add(processor, request, *args, **kw)
    if spec is not None:
        states = processor.request_states
        state = states[request.request_id]
        # vLLM adds choices in order, so a later one finds the prompt rows on an earlier one. They
        # are not stored on the parent request, which vLLM may never free after an abort.
        earlier = state.parent_req.child_requests if state.request_index else ()
        sibling = next(filter(None, map(_rows_of, map(states.get, earlier))), None)
        state._logits = SequenceRows(spec, params.output_kind.name, sibling)


def process_outputs(
    process: Original,
    processor: Any,
    engine_core_outputs: list[Any],
    engine_core_timestamp: float | None = None,
    iteration_stats: Any = None,
    *args: Any,
    **kw: Any,
) -> Any:
    """Stores the step's rows before vLLM sees its tokens. Raising here would end all requests."""
    states, timing = processor.request_states, (engine_core_timestamp, iteration_stats)
    failures = _file_arrived(states)
    for output in engine_core_outputs:
        rows, tokens = _rows_of(states.get(output.request_id)), output.new_token_ids
        if rows and tokens and (error := rows.check_new_tokens(len(tokens))):
            failures.setdefault(output.request_id, error)
    if not failures:
        return process(processor, engine_core_outputs, *timing, *args, **kw)
    # Errors are processed in a separate call, since vLLM indexes the other arguments by position
    # in its list. It ends a request at its first error, and ignores that request's later outputs.
    errors = [_error_output(states[id_], error) for id_, error in failures.items()]
    ended = process(processor, errors, *timing)
    result = process(processor, engine_core_outputs, *timing, *args, **kw)
    result.request_outputs += ended.request_outputs
    result.reqs_to_abort += failures
    return result


def attach_generated(new_completion: Original, state: Any, *args: Any, **kw: Any) -> Any:
    """Attaches a row per token. vLLM has applied stop strings, `stream_interval` and aborts."""
    completion = new_completion(state, *args, **kw)
    if (sequence := _rows_of(state)) is not None:
        # vLLM's list would go on growing after this output is handed over.
        completion.token_ids = list(completion.token_ids)
        for part, name in GENERATED.items():
            if (rows := sequence.parts.get(part)) is not None:
                read = rows.read_raw if sequence.is_raw else rows.read
                get = rows.take if sequence.is_delta else read
                setattr(completion, name, get(len(completion.token_ids)))
    return completion


def attach_prompt(make_output: Original, state: Any, *args: Any, **kw: Any) -> Any:
    output = make_output(state, *args, **kw)
    if (sequence := _rows_of(state)) is not None:
        sequence.prompt.attach(output, sequence.is_delta, sequence.is_raw)
    return output


def _rows_of(state: Any) -> SequenceRows | None:
    return getattr(state, "_logits", None)


def _file_arrived(states: dict[str, Any]) -> Failures:
    """Stores a step's rows with their requests. Returns those of our requests that have failed."""
    packets, failures, outputs = carrier.take_arrived()
    tokens = {output.request_id: output.new_token_ids for output in outputs}
    for packet in packets:
        _file(packet, states, tokens, failures)
    return {request_id: error for request_id, error in failures.items() if request_id in states}


def _file(
    packet: Packet, states: dict[str, Any], tokens: dict[str, list[int]], failures: Failures
) -> None:
    """Files one packet. A generated row is kept only if the scheduler has kept its token."""
    header = packet.header
    part, head_id, firsts = header.part, header.head_id, header.firsts
    for i, (request_id, slice_) in enumerate(zip(header.request_ids, packet.slices(), strict=True)):
        # The request may have been aborted, or may belong to another front end.
        if (sequence := _rows_of(states.get(request_id))) is None or request_id in failures:
            continue
        if firsts is None and not tokens.get(request_id):
            continue
        try:
            if head_id is not None:
                sequence.check_head_id(part, head_id)
            if firsts is None:
                sequence.parts[part].add_generated_rows(slice_, tokens[request_id])
            else:
                sequence.parts[part].add_prompt_rows(slice_, firsts[i])
                sequence.prompt.on_new_rows(states[request_id])
        except Exception as error:
            failures[request_id] = failure(f"{type(error).__name__}: {error}")


def _error_output(state: Any, message: str) -> Any:
    """Returns an output that fails a request. `AsyncLLM` raises it; `LLM` sets `stop_reason`."""
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    logger.error("Request %s: %s", state.request_id, message)
    fields = {"finish_reason": FinishReason.ERROR, "stop_reason": message}
    return EngineCoreOutput(state.request_id, [], **fields, **versions.error_fields(state, message))
