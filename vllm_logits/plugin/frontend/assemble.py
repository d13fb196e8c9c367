"""In the front process: files arriving rows under their requests, and puts them on the outputs.

All state hangs on vLLM's own objects, so it goes when they do.
"""

import logging
from collections.abc import Callable
from typing import Any

from vllm_logits.outputs import GENERATED
from vllm_logits.plugin import legacy
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.errors import NO_PROCESSED_ROWS, refusal
from vllm_logits.plugin.frontend.admit import asks
from vllm_logits.plugin.frontend.row_buffer import RowBuffer
from vllm_logits.plugin.ipc import carrier
from vllm_logits.plugin.ipc.carrier import Packet, Slice
from vllm_logits.protocol.errors import Code, tagged
from vllm_logits.request.spec import Spec

logger = logging.getLogger("vllm.logits")


class SequenceRows:
    """All the rows of one sequence. With n > 1, every choice sees the first one's prompt rows.

    Attributes:
        is_raw: Whether its rows only go into a whole HTTP reply, and so stay bytes.
    """

    def __init__(self, spec: Spec, is_delta: bool, sibling: "SequenceRows | None") -> None:
        self.is_delta, self.is_raw = is_delta, spec.destination == "reply"
        prompt = spec.parts.get("prompt")
        # A pooled prompt is sent once, rather than with a pooled row for each step.
        streams = spec.destination == "stream" and not (prompt and prompt.view.wanted.max_pool)
        streamed = {"prompt": streams} | dict.fromkeys(GENERATED, is_delta)
        self.parts = {
            name: RowBuffer(part, streamed.get(name, False)) for name, part in spec.parts.items()
        }
        self.prompt: _PromptRows = (
            sibling.prompt if sibling else _PromptRows(spec, self.parts, streams)
        )
        self._hidden_parts = {name for name, part in spec.parts.items() if part.view.wanted.hidden}
        self._head_id: str | None = None  # one head must fit the states of all those parts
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
        """Returns the problem, if any. Rows travel ahead of their tokens, so they must be here."""
        self._num_tokens += len(new_token_ids)
        for name, rows in self.parts.items():
            if rows.is_generated:
                arrived = rows.end == self._num_tokens and rows.ends_with(new_token_ids)
            else:
                arrived = rows.complete
            if not arrived:
                return (
                    f"the engine sent tokens without their {name} rows. Check that vllm-logits "
                    "is installed, and allowed by VLLM_PLUGINS, wherever the workers run"
                )
        return None


class _PromptRows:
    def __init__(self, spec: Spec, parts: dict[str, RowBuffer], is_streamed: bool) -> None:
        self._rows, self._table = parts.get("prompt"), legacy.Table.of(spec, parts)
        self._is_streamed, self._is_sent = is_streamed, False

    def note_arrival(self, state: Any) -> None:
        """A stream over HTTP gets the rows so far at once, in an output of their own."""
        if self._table is not None:
            self._table.prepare()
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


def add_request(
    add: Callable[..., None], processor: Any, request: Any, *args: Any, **kw: Any
) -> None:
    params = request.sampling_params
    if (spec := Spec.read(params)) is None and asks(params):
        raise refusal("logits cannot be had for a ready-made EngineCoreRequest. Pass the prompt.")
    add(processor, request, *args, **kw)
    if spec is not None:
        states = processor.request_states
        state = states[request.request_id]
        # Choices are added in order. Their parent could not hold the prompt's rows: after an
        # abort, vLLM may keep it for ever.
        earlier = state.parent_req.child_requests if state.request_index else ()
        sibling = next(filter(None, map(_rows_of, map(states.get, earlier))), None)
        state._logits = SequenceRows(spec, params.output_kind.name == "DELTA", sibling)


def process_outputs(
    process: Callable[..., Any],
    processor: Any,
    engine_core_outputs: list[Any],
    engine_core_timestamp: float | None = None,
    iteration_stats: Any = None,
    *args: Any,
    **kw: Any,
) -> Any:
    """Files the step's rows first. An exception here would end every request, so none is raised."""
    states, timing = processor.request_states, (engine_core_timestamp, iteration_stats)
    failures: dict[str, str] = {}
    for packet, failed in carrier.receive():
        failures |= failed if packet is None else _distribute(packet, states)
    for output in engine_core_outputs:
        rows = _rows_of(states.get(output.request_id))
        if rows and output.new_token_ids and (cause := rows.check_new_tokens(output.new_token_ids)):
            failures.setdefault(output.request_id, cause)
    if not failures:
        return process(processor, engine_core_outputs, *timing, *args, **kw)
    # Errors get a call of their own, since the other arguments are indexed by vLLM's list. vLLM
    # ends a request at its first error, and ignores its later outputs.
    errors = [_error_output(states[id_], cause) for id_, cause in failures.items() if id_ in states]
    ended = process(processor, errors, *timing)
    result = process(processor, engine_core_outputs, *timing, *args, **kw)
    result.request_outputs += ended.request_outputs
    result.reqs_to_abort += failures
    return result


def attach_generated(new_completion: Callable[..., Any], state: Any, *args: Any, **kw: Any) -> Any:
    """`token_ids` is final here: past stop strings, `stream_interval` and aborts."""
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


def attach_prompt(make_output: Callable[..., Any], state: Any, *args: Any, **kw: Any) -> Any:
    output = make_output(state, *args, **kw)
    if output is not None and (sequence := _rows_of(state)) is not None:
        sequence.prompt.attach(output, sequence.is_delta, sequence.is_raw)
    return output


def _rows_of(state: Any) -> SequenceRows | None:
    return getattr(state, "_logits", None)


def _distribute(packet: Packet, states: dict[str, Any]) -> dict[str, str]:
    """Returns the requests that failed, with the cause."""
    failures = {}
    for slice_ in packet.header.slices:
        if (sequence := _rows_of(state := states.get(slice_.request_id))) is not None:
            try:
                sequence.put(packet, slice_)
                if slice_.first is not None:
                    sequence.prompt.note_arrival(state)
            except Exception as error:
                failures[slice_.request_id] = f"{type(error).__name__}: {error}"
    return failures


def _error_output(state: Any, cause: str) -> Any:
    """`AsyncLLM` raises the error. `LLM` returns the other results, and this as the stop reason."""
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    code = Code.NO_PROCESSED_ROWS if cause == NO_PROCESSED_ROWS else Code.ROWS_FAILED
    message = tagged(f"This request could not be given its logits: {cause}.", code)
    logger.error("Request %s: %s", state.request_id, message)
    return EngineCoreOutput(
        state.request_id,
        [],
        finish_reason=FinishReason.ERROR,
        stop_reason=message,
        **versions.error_fields(state, message),
    )
