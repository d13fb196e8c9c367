"""Collects arriving rows for their requests, and attaches them to vLLM's outputs.

Each of vLLM's request objects holds its own rows, and the `Assembler` that all of them share. So
both are freed with the requests. The backlog is filed before vLLM forgets a request.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.errors import failure, logger, refusal
from vllm_logits.plugin.frontend.admit import wants_logits
from vllm_logits.plugin.frontend.backlog import Backlog
from vllm_logits.plugin.frontend.row_buffer import RowBuffer
from vllm_logits.plugin.frontend.sequence_rows import SequenceRows, missing_rows
from vllm_logits.plugin.ipc import carrier
from vllm_logits.plugin.ipc.carrier import Failures
from vllm_logits.plugin.ipc.packet import Block, Packet
from vllm_logits.request.spec import Spec


class Assembler:
    """Files the rows of one output processor's requests. It lives while any of them wants logits.

    Attributes:
        failures: The requests that have failed, but have not been ended yet.
    """

    def __init__(self, states: dict[str, Any]) -> None:
        self.failures: Failures = {}
        self.backlog = Backlog(functools.partial(_store_generated, states, self.failures))
        self._states = states
        self._without_tokens: set[str] = set()

    def expect(self, request_id: str) -> None:
        """Notes a new request, whose first token is to be checked."""
        if len(self._without_tokens) > 2 * len(self._states):  # Many have been aborted.
            self._without_tokens &= self._states.keys()
        self._without_tokens.add(request_id)

    def receive(self, packets: list[Packet], outputs: Sequence[Any]) -> None:
        """Takes the packets and all the outputs of one step."""
        kept = {output.request_id: len(output.new_token_ids) for output in outputs}
        for request_id in self.failures:  # Their rows in the packets are undefined.
            kept.pop(request_id, None)
        for packet in packets:
            if packet.header.firsts is None:
                self.backlog.add(packet, kept)
            else:
                self._store_prompts(packet, packet.header.firsts)

    def check_first_tokens(self, outputs: list[Any]) -> None:
        """Fails a request early if its first token has no rows. They never come after it."""
        if not self._without_tokens:
            return
        first = self._without_tokens & {each.request_id for each in outputs if each.new_token_ids}
        self._without_tokens -= first
        for request_id in first:
            sequence = _rows_of(self._states.get(request_id))
            for name, rows in sequence.parts.items() if sequence else ():
                if not self._has_arrived(request_id, name, rows):
                    self.failures.setdefault(request_id, missing_rows(name))

    def _has_arrived(self, request_id: str, part: str, rows: RowBuffer) -> bool:
        if not rows.is_generated:
            return rows.complete
        return bool(rows.end) or self.backlog.has_rows(request_id, part)

    def _store_prompts(self, packet: Packet, firsts: list[int]) -> None:
        remaining = iter(firsts)
        for block in packet.blocks():
            places = zip(block.request_ids, block.first_rows(), remaining, strict=False)
            for index, (request_id, row, first) in enumerate(places):
                # The request may have been aborted, or may belong to another front end.
                sequence = _rows_of(state := self._states.get(request_id))
                if sequence is None or request_id in self.failures:
                    continue
                try:
                    sequence.buffer_for(block.header).add_prompt_rows(block, index, row, first)
                    sequence.prompt.on_new_rows(state)
                except Exception as error:
                    self.failures[request_id] = _failure_of(error)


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
        if (assembler := _assembler_of(processor)) is None:
            processor._logits_assembler = weakref.ref(assembler := Assembler(states))
        state._logits_assembler = assembler
        assembler.expect(request.request_id)


def process_outputs(
    process: Original,
    processor: Any,
    engine_core_outputs: list[Any],
    engine_core_timestamp: float | None = None,
    iteration_stats: Any = None,
    *args: Any,
    **kw: Any,
) -> Any:
    """Takes the step's rows before vLLM sees its tokens. Raising here would end all requests."""
    states, timing = processor.request_states, (engine_core_timestamp, iteration_stats)
    packets, failures, outputs = carrier.take_arrived()
    if (assembler := _assembler_of(processor)) is not None:
        assembler.failures |= failures
        assembler.receive(packets, outputs)
        assembler.check_first_tokens(engine_core_outputs)
        failures = assembler.failures.copy()
        assembler.failures.clear()
    failures = {request_id: error for request_id, error in failures.items() if request_id in states}
    if not failures:
        return process(processor, engine_core_outputs, *timing, *args, **kw)
    _file_backlog(processor)
    # Errors are processed in a separate call, since vLLM indexes the other arguments by position
    # in its list. It ends a request at its first error, and ignores that request's later outputs.
    errors = [_error_output(states[id_], error) for id_, error in failures.items()]
    ended = process(processor, errors, *timing)
    result = process(processor, engine_core_outputs, *timing, *args, **kw)
    result.request_outputs += ended.request_outputs
    result.reqs_to_abort += failures
    return result


def abort_requests(abort: Original, processor: Any, *args: Any, **kw: Any) -> Any:
    """vLLM forgets an aborted request before it makes the last output, which needs its rows."""
    _file_backlog(processor)
    return abort(processor, *args, **kw)


def attach_generated(new_completion: Original, state: Any, *args: Any, **kw: Any) -> Any:
    """Attaches a row per token. vLLM has applied stop strings, `stream_interval` and aborts."""
    completion = new_completion(state, *args, **kw)
    if (sequence := _rows_of(state)) is None:
        return completion
    assembler: Assembler = state._logits_assembler
    assembler.backlog.file()
    mismatch = sequence.attach_generated(completion)
    if mismatch and completion.finish_reason != "error":
        # This output carries the error. If it was not the last, the next step ends the request.
        message = assembler.failures.setdefault(state.request_id, mismatch)
        completion.finish_reason, completion.stop_reason = "error", message
        logger.error("Request %s: %s", state.request_id, message)
        versions.raise_in_reader(state, message)
    return completion


def attach_prompt(make_output: Original, state: Any, *args: Any, **kw: Any) -> Any:
    output = make_output(state, *args, **kw)
    if (sequence := _rows_of(state)) is not None:
        sequence.prompt.attach(output, sequence.is_delta, sequence.is_raw)
    return output


def _rows_of(state: Any) -> SequenceRows | None:
    return getattr(state, "_logits", None)


def _assembler_of(processor: Any) -> Assembler | None:
    reference = vars(processor).get("_logits_assembler")
    return reference and reference()


def _file_backlog(processor: Any) -> None:
    if (assembler := _assembler_of(processor)) is not None:
        assembler.backlog.file()


def _store_generated(
    states: dict[str, Any], failures: Failures, block: Block, request_id: str, row: int, count: int
) -> None:
    if (sequence := _rows_of(states.get(request_id))) is not None:
        try:
            sequence.buffer_for(block.header).add_generated_rows(block, row, count)
        except Exception as error:
            failures.setdefault(request_id, _failure_of(error))


def _failure_of(error: Exception) -> str:
    return failure(f"{type(error).__name__}: {error}")


def _error_output(state: Any, message: str) -> Any:
    """Returns an output that fails a request. `AsyncLLM` raises it; `LLM` sets `stop_reason`."""
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    logger.error("Request %s: %s", state.request_id, message)
    fields = {"finish_reason": FinishReason.ERROR, "stop_reason": message}
    return EngineCoreOutput(state.request_id, [], **fields, **versions.error_fields(state, message))
