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
from vllm_logits.plugin.ipc.carrier import Failures, Packet, Slice
from vllm_logits.request.columns import columns
from vllm_logits.request.spec import Spec


class SequenceRows:
    """All the rows of one sequence. With n > 1, all choices share the first one's prompt rows.

    Attributes:
        is_raw: Whether the rows are for an unstreamed HTTP reply, which needs bytes, not tensors.
    """

    def __init__(self, spec: Spec, is_delta: bool, sibling: "SequenceRows | None") -> None:
        self.is_delta, self.is_raw = is_delta, spec.destination == "reply"
        prompt = spec.parts.get("prompt")
        # A prompt with an aggregate, such as `pooled`, is sent whole rather than step by step.
        streams = spec.destination == "stream" and not (
            prompt and AGGREGATES.keys() & columns(prompt.view.wanted, prompt.head)
        )
        streamed = {"prompt": streams} | dict.fromkeys(GENERATED, is_delta)
        self.parts = {
            name: RowBuffer(part, streamed.get(name, False)) for name, part in spec.parts.items()
        }
        self.prompt: _PromptRows = (
            sibling.prompt if sibling else _PromptRows(spec, self.parts, streams)
        )
        self._hidden_parts = {name for name, part in spec.parts.items() if part.view.wanted.hidden}
        self._head_id: str | None = None  # All hidden states must belong to the same LM head.
        self._num_tokens = 0

    def put(self, packet: Packet, slice_: Slice) -> None:
        if slice_.part in self._hidden_parts:
            if self._head_id not in (None, packet.header.head_id):
                raise ValueError(
                    "the head's weights changed while its hidden states were collected"
                )
            self._head_id = packet.header.head_id
        self.parts[slice_.part].put(packet, slice_)

    def check_new_tokens(self, new_token_ids: list[int]) -> str | None:
        """Returns a failure message if rows are missing. They never arrive after their tokens."""
        self._num_tokens += len(new_token_ids)
        for name, rows in self.parts.items():
            if rows.is_generated:
                arrived = rows.end == self._num_tokens and rows.ends_with(new_token_ids)
            else:
                arrived = rows.complete
            if not arrived:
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
        state._logits = SequenceRows(spec, params.output_kind.name == "DELTA", sibling)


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
    failures = carrier.deliver(lambda packet: _distribute(packet, states))
    for output in engine_core_outputs:
        rows = _rows_of(states.get(output.request_id))
        if rows and output.new_token_ids and (error := rows.check_new_tokens(output.new_token_ids)):
            failures.setdefault(output.request_id, error)
    if not failures:
        return process(processor, engine_core_outputs, *timing, *args, **kw)
    # Errors are processed in a separate call, since vLLM indexes the other arguments by position
    # in its list. It ends a request at its first error, and ignores that request's later outputs.
    errors = [_error_output(states[id_], error) for id_, error in failures.items() if id_ in states]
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
    if output is not None and (sequence := _rows_of(state)) is not None:
        sequence.prompt.attach(output, sequence.is_delta, sequence.is_raw)
    return output


def _rows_of(state: Any) -> SequenceRows | None:
    return getattr(state, "_logits", None)


def _distribute(packet: Packet, states: dict[str, Any]) -> Failures:
    """Stores each slice of a packet with its request. Returns those for which that failed."""
    failures = {}
    for slice_ in packet.header.slices:
        if (sequence := _rows_of(state := states.get(slice_.request_id))) is not None:
            try:
                sequence.put(packet, slice_)
                if slice_.first is not None:
                    sequence.prompt.on_new_rows(state)
            except Exception as error:
                failures[slice_.request_id] = failure(f"{type(error).__name__}: {error}")
    return failures


def _error_output(state: Any, message: str) -> Any:
    """Returns an output that fails a request. `AsyncLLM` raises it; `LLM` sets `stop_reason`."""
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    logger.error("Request %s: %s", state.request_id, message)
    fields = {"finish_reason": FinishReason.ERROR, "stop_reason": message}
    return EngineCoreOutput(state.request_id, [], **fields, **versions.error_fields(state, message))
