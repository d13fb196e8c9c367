"""Carries a step's rows from the worker, through the engine core, to the front end.

Rows travel in packets inside vLLM's own messages, and the functions below are in the order of that
journey. Out of the engine core, each packet rides in an extra `EngineCoreOutput`, its *carrier*.
vLLM finds a request's logprobs by the index of its output in the step's list. So carriers go at
the end of that list, and are removed before vLLM's front end reads it.
"""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import msgspec

from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.errors import failure, logger
from vllm_logits.plugin.ipc import mailbox
from vllm_logits.plugin.ipc.packet import Packet, PacketHeader
from vllm_logits.request import columns
from vllm_logits.request.spec import Spec

# This is both the key of our entry in a worker's output and the request id of every carrier.
# Every real id has a random suffix, and vLLM ignores outputs for ids that it does not know.
CARRIER = "\0vllm-logits"

# Maps the id of each failed request to its message, as `errors.failure` writes it.
Failures = dict[str, str]


@dataclass
class StepPackets:
    """A worker's results for one step. On a GPU, `wait_for_copies` completes their buffers."""

    packets: list[Packet] = field(default_factory=list)
    failures: Failures = field(default_factory=dict)
    wait_for_copies: Callable[[], None] | None = None


_DECODER = columns.decoder(PacketHeader)
_CLIENT_INDEX = operator.attrgetter("client_index")
# This holds a step's carriers and its other outputs, until `take_arrived` opens them. In vLLM, the
# task that receives a step's outputs processes them.
_arrived: ContextVar[tuple[list[Any], list[Any]] | None] = ContextVar("arrived", default=None)


def attach_packets(get_output: Original, async_output: Any) -> Any:
    """Runs in the worker, perhaps on another thread and after the next step has begun.

    `ModelRunnerOutput` takes no new attributes, so the packets go into one of its dicts.
    """
    output = get_output(async_output)
    if (packets := vars(async_output).pop("_logits", None)) is not None:
        if packets.wait_for_copies is not None:
            packets.wait_for_copies()
            packets.wait_for_copies = None  # It could not be pickled for another process.
        output.prompt_token_id_logprobs_dict[CARRIER] = packets
    return output


def forward_packets(
    update: Original, scheduler: Any, scheduler_output: Any, model_runner_output: Any
) -> Any:
    """Runs in the engine core. Adds a carrier for each packet to the message that has its tokens.

    The requests' own outputs cannot carry the rows, since an unfinished prefill has no output.
    """
    step: StepPackets | None = model_runner_output.prompt_token_id_logprobs_dict.pop(CARRIER, None)
    if step is None:
        return update(scheduler, scheduler_output, model_runner_output)
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

    # The update forgets the requests that finish, so they are looked up first.
    recipients = _recipients_of(step, scheduler)
    failed = {request_id: _recipients([request_id], scheduler) for request_id in step.failures}
    outputs = update(scheduler, scheduler_output, model_runner_output)

    def send(client_index: int, message: dict[str, Any], buffer: Any = None) -> None:
        # `routed_experts` is the one field whose array vLLM sends without a copy.
        carrier = EngineCoreOutput(CARRIER, [], routed_experts=buffer, kv_transfer_params=message)
        outputs.setdefault(client_index, EngineCoreOutputs()).outputs.append(carrier)

    for packet, by_client in zip(step.packets, recipients, strict=True):
        for client_index, request in by_client.items():
            try:
                send(client_index, *_message(packet, request, is_only_copy=len(by_client) == 1))
            except (OSError, MemoryError) as error:
                cause = f"the host had no memory to pass its rows on ({error})"
                send(client_index, {"failures": _failures(packet.header, cause)})
    for request_id, by_client in failed.items():
        for client_index in by_client:
            send(client_index, {"failures": {request_id: step.failures[request_id]}})
    return outputs


def _recipients_of(step: StepPackets, scheduler: Any) -> list[dict[int, Any]]:
    return [_recipients(packet.header.request_ids, scheduler) for packet in step.packets]


def _recipients(request_ids: list[str], scheduler: Any) -> dict[int, Any]:
    """Maps each front end that has some of these requests to one of them.

    Each gets the whole packet, and reads only the rows of its own requests.
    """
    requests = list(filter(None, map(scheduler.requests.get, request_ids)))
    return dict(zip(map(_CLIENT_INDEX, requests), requests, strict=True))


def _message(packet: Packet, request: Any, is_only_copy: bool) -> tuple[dict[str, Any], Any]:
    """Returns a carrier's message, and its buffer unless that went through the mailbox."""
    header, buffer = packet.header, packet.buffer
    spec = Spec.read(request.sampling_params) if len(buffer) >= mailbox.MIN_BYTES else None
    if spec and spec.mailbox and (file_id := mailbox.send(spec.mailbox, buffer, is_only_copy)):
        return {"header": columns.encode(msgspec.structs.replace(header, file_id=file_id))}, None
    # A read-only buffer is a view of the executor's shared memory, which is reused.
    return {"header": columns.encode(header)}, buffer if buffer.flags.writeable else buffer.copy()


def remove_carriers(get_output: Original, client: Any) -> Any:
    """Runs in the front end as a step's outputs arrive, before vLLM splits them into batches."""
    return _without_carriers(get_output(client))


async def remove_carriers_async(get_output: Original, client: Any) -> Any:
    return _without_carriers(await get_output(client))


def _without_carriers(step: Any) -> Any:
    if carriers := [output for output in step.outputs if output.request_id == CARRIER]:
        # vLLM would not process an empty list, so a step that has only rows keeps one carrier.
        step.outputs = [x for x in step.outputs if x.request_id != CARRIER] or carriers[:1]
        _arrived.set((carriers, step.outputs))
    return step


def take_arrived() -> tuple[list[Packet], Failures, Sequence[Any]]:
    """Returns a step's packets, its failed requests and all its outputs, once for each step."""
    if (arrived := _arrived.get()) is None:
        return [], {}, ()
    _arrived.set(None)
    (carriers, outputs), packets, failures = arrived, [], Failures()
    for opened in map(_open, carriers):
        if isinstance(opened, Packet):
            packets.append(opened)
        else:
            failures |= opened
    return packets, failures, outputs


def _open(carrier: Any) -> Packet | Failures:
    message, buffer = carrier.kv_transfer_params, carrier.routed_experts
    carrier.routed_experts = None  # An idle vLLM keeps its last outputs, and would keep the buffer.
    if "failures" in message:
        return message["failures"]
    try:
        header = _DECODER.decode(message["header"])
    except Exception:  # Its requests are unknown. They fail when their tokens come without rows.
        logger.exception("A packet of logits could not be read.")
        return {}
    try:
        packet = Packet(
            header, mailbox.local().receive(header.file_id) if header.file_id else buffer
        )
    except Exception as error:
        cause = f"its rows could not be opened ({error}). Check `ulimit -n` and free memory"
        return _failures(header, cause)
    return packet if packet.is_whole else _failures(header, "the packet of its rows is cut short")


def _failures(header: PacketHeader, cause: str) -> Failures:
    return dict.fromkeys(header.request_ids, failure(cause))
