"""Carries a step's rows from the worker, through the engine core, to the front end.

Rows travel in packets inside vLLM's own messages, and the functions below are in the order of that
journey. Out of the engine core, each packet rides in an extra `EngineCoreOutput`, its *carrier*.
vLLM finds a request's logprobs by the index of its output in the step's list. So carriers go at
the end of that list, and are removed before vLLM's front end reads it.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from vllm_logits.plugin.compat.patching import Original
from vllm_logits.plugin.errors import failure, logger
from vllm_logits.plugin.ipc import mailbox
from vllm_logits.request import columns
from vllm_logits.request.columns import HeadShape
from vllm_logits.request.spec import Spec

# This is both the key of our entry in a worker's output and the request id of every carrier.
# Every real id has a random suffix, and vLLM ignores outputs for ids that it does not know.
CARRIER = "\0vllm-logits"

# Maps the id of each failed request to its message, as `errors.failure` writes it.
Failures = dict[str, str]


class Slice(msgspec.Struct, array_like=True, gc=False):
    """The rows of a packet that belong to one part of one request.

    Attributes:
        first: The index of the first row within its part, or None for generated rows, which
            follow the rows that were sent before.
        offsets: The byte offset of each array in the packet's buffer.
    """

    request_id: str
    part: str
    first: int | None
    count: int
    offsets: dict[str, int]


class PacketHeader(msgspec.Struct, array_like=True):
    """Describes a packet's buffer. `file_id` is set if the buffer was sent through the mailbox."""

    head: HeadShape
    head_id: str | None
    slices: list[Slice]
    file_id: str | None = None


@dataclass
class Packet:
    """One buffer of computed rows, which may belong to several requests."""

    header: PacketHeader
    buffer: NDArray[np.uint8]

    @functools.cached_property
    def data(self) -> memoryview:
        """Returns the buffer as a memoryview, which is faster to slice than an array."""
        return self.buffer.data


@dataclass
class StepPackets:
    """A worker's results for one step. On a GPU, `wait_for_copies` completes their buffers."""

    packets: list[Packet] = field(default_factory=list)
    failures: Failures = field(default_factory=dict)
    wait_for_copies: Callable[[], None] | None = None


_DECODER = columns.decoder(PacketHeader)
# This holds a step's carriers. In vLLM, the task that receives a step's outputs processes them.
_arrived: ContextVar[Sequence[Any]] = ContextVar("arrived", default=())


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
    requests = {
        request_id: request
        for request_id in model_runner_output.req_ids
        if (request := scheduler.requests.get(request_id)) is not None
    }
    outputs = update(scheduler, scheduler_output, model_runner_output)
    kept = {o.request_id: len(o.new_token_ids) for each in outputs.values() for o in each.outputs}

    def send(client_index: int, message: dict[str, Any], buffer: Any = None) -> None:
        # `routed_experts` is the one field whose array vLLM sends without a copy.
        carrier = EngineCoreOutput(CARRIER, [], routed_experts=buffer, kv_transfer_params=message)
        outputs.setdefault(client_index, EngineCoreOutputs()).outputs.append(carrier)

    for packet in step.packets:
        header, buffer = packet.header, packet.buffer
        by_client = _slices_by_client(header.slices, requests, kept, step.failures)
        for client_index, slices in by_client.items():
            try:
                file_id = _try_mailbox(buffer, requests[slices[0].request_id], len(by_client) == 1)
                # A read-only buffer is a view of the executor's shared memory, which is reused.
                if file_id is None and not buffer.flags.writeable:
                    buffer = buffer.copy()
                encoded = columns.encode(PacketHeader(header.head, header.head_id, slices, file_id))
                send(client_index, {"header": encoded}, None if file_id else buffer)
            except (OSError, MemoryError) as error:
                message = failure(f"the host had no memory to pass its rows on ({error})")
                step.failures |= {each.request_id: message for each in slices}
    for request_id, message in step.failures.items():
        if request_id in requests:
            send(requests[request_id].client_index, {"failures": {request_id: message}})
    return outputs


def remove_carriers(get_output: Original, client: Any) -> Any:
    """Runs in the front end as a step's outputs arrive, before vLLM splits them into batches."""
    return _without_carriers(get_output(client))


async def remove_carriers_async(get_output: Original, client: Any) -> Any:
    return _without_carriers(await get_output(client))


def _without_carriers(step: Any) -> Any:
    if carriers := [output for output in step.outputs if output.request_id == CARRIER]:
        _arrived.set(carriers)
        # vLLM would not process an empty list, so a step that has only rows keeps one carrier.
        step.outputs = [x for x in step.outputs if x.request_id != CARRIER] or carriers[:1]
    return step


def deliver(store: Callable[[Packet], Failures]) -> Failures:
    """Passes each of the step's packets to `store`, once. Returns all the requests that failed."""
    failures: Failures = {}
    if carriers := _arrived.get():
        _arrived.set(())
        for opened in map(_open, carriers):
            failures |= store(opened) if isinstance(opened, Packet) else opened
    return failures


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
        return Packet(header, mailbox.local().receive(header.file_id) if header.file_id else buffer)
    except Exception as error:
        cause = f"its rows could not be opened ({error}). Check `ulimit -n` and free memory"
        return {each.request_id: failure(cause) for each in header.slices}


def _slices_by_client(
    slices: list[Slice], requests: dict[str, Any], kept: dict[str, int], failed: Failures
) -> dict[int, list[Slice]]:
    """Groups slices by front end, and trims generated rows to the tokens the scheduler has kept."""
    by_client = defaultdict(list)
    for each in slices:
        if each.first is None:
            each.count = min(each.count, kept.get(each.request_id, 0))
        if each.count and each.request_id in requests and each.request_id not in failed:
            by_client[requests[each.request_id].client_index].append(each)
    return by_client


def _try_mailbox(buffer: NDArray[np.uint8], request: Any, consume: bool) -> str | None:
    spec = Spec.read(request.sampling_params) if len(buffer) >= mailbox.MIN_BYTES else None
    return mailbox.send(spec.mailbox, buffer, consume) if spec and spec.mailbox else None
