"""Carries a step's rows from the worker, through the engine's core, to the front process.

Packets travel inside vLLM's own outputs. The functions below are in the order of that journey.

vLLM finds a request's logprobs by the index of its output in the step's list. So packets go at the
end of that list, and are taken off before vLLM's front reads it.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from vllm_logits.compute.results import Results
from vllm_logits.plugin.ipc import mailbox
from vllm_logits.plugin.worker.selection import SelectedRows
from vllm_logits.request import columns
from vllm_logits.request.columns import HeadShape
from vllm_logits.request.spec import Spec

logger = logging.getLogger("vllm.logits")

# The key of our entry in a worker's output, and the request id of the outputs that carry it on.
# Every real id has a random suffix, and vLLM ignores outputs for ids that it does not know.
CARRIER = "\0vllm-logits"


class Slice(msgspec.Struct, array_like=True, gc=False):
    """The rows of a packet that belong to one part of one request.

    Attributes:
        first: The number of the first row in its part. Generated rows have None, and simply
            follow those before.
        offsets: The byte of the buffer at which each array begins.
    """

    request_id: str
    part: str
    first: int | None
    count: int
    offsets: dict[str, int]


class Header(msgspec.Struct, array_like=True):
    """`ticket` names the buffer in the front's mailbox, if it went that way."""

    head: HeadShape
    head_id: str | None
    slices: list[Slice]
    ticket: str | None = None


@dataclass
class Packet:
    """The results of one pass."""

    header: Header
    buffer: NDArray[np.uint8]

    @functools.cached_property
    def data(self) -> memoryview:
        """The buffer, for the front to slice."""
        return self.buffer.data

    @classmethod
    def of(
        cls, results: Results, segments: Sequence[SelectedRows], head_id: str | None
    ) -> "Packet":
        slices = [
            Slice(s.request.id, s.part, None if s.is_generated else s.first, s.count, offsets)
            for s, offsets in zip(segments, results.offsets, strict=True)
        ]
        return cls(Header(results.head, head_id, slices), results.buffer)


@dataclass
class StepPackets:
    """All that a worker has for one step.

    Attributes:
        failures: Maps request ids to causes.
        land: Fills the packets' buffers, if their rows are still on their way from a GPU.
    """

    packets: list[Packet] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    land: Callable[[], None] | None = None


_DECODER = columns.decoder(Header)
# The step's carriers. The task that receives a step's outputs is the one that processes them.
_arrived: ContextVar[Sequence[Any]] = ContextVar("arrived", default=())


def attach(get_output: Callable[..., Any], pending: Any) -> Any:
    """In the worker, perhaps on another thread and after the next step began.

    `ModelRunnerOutput` takes no new attributes, so the packets ride in one of its dicts.
    """
    output = get_output(pending)
    if (packets := vars(pending).pop("_logits", None)) is not None:
        if packets.land is not None:
            packets.land()
            packets.land = None  # which could not go to another process
        output.prompt_token_id_logprobs_dict[CARRIER] = packets
    return output


def forward(
    update: Callable[..., Any], scheduler: Any, scheduler_output: Any, model_runner_output: Any
) -> Any:
    """In the core. Sends each packet as an output of its own, in the message of its tokens.

    Stock outputs could not carry them: there is none for an unfinished prefill.
    """
    step: StepPackets | None = model_runner_output.prompt_token_id_logprobs_dict.pop(CARRIER, None)
    if step is None:
        return update(scheduler, scheduler_output, model_runner_output)
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

    # Read before the update, which forgets the requests that finish.
    requests = {
        request_id: request
        for request_id in model_runner_output.req_ids
        if (request := scheduler.requests.get(request_id)) is not None
    }
    outputs = update(scheduler, scheduler_output, model_runner_output)
    kept = {o.request_id: len(o.new_token_ids) for each in outputs.values() for o in each.outputs}

    def send(front: int, message: dict[str, Any], buffer: Any = None) -> None:
        # `routed_experts` is the one field whose array vLLM sends without a copy.
        carrier = EngineCoreOutput(CARRIER, [], routed_experts=buffer, kv_transfer_params=message)
        outputs.setdefault(front, EngineCoreOutputs()).outputs.append(carrier)

    for packet in step.packets:
        header, buffer = packet.header, packet.buffer
        by_front = _by_front(header.slices, requests, kept, step.failures)
        for front, slices in by_front.items():
            try:
                ticket = _post(buffer, requests[slices[0].request_id], consume=len(by_front) == 1)
                # A read-only buffer is a view of an executor's channel, which will be reused.
                if ticket is None and not buffer.flags.writeable:
                    buffer = buffer.copy()
                encoded = columns.encode(Header(header.head, header.head_id, slices, ticket))
                send(front, {"header": encoded}, None if ticket else buffer)
            except (OSError, MemoryError) as error:
                cause = f"the host had no memory to pass its rows on ({error})"
                step.failures |= {each.request_id: cause for each in slices}
    for request_id, cause in step.failures.items():
        if request_id in requests:
            send(requests[request_id].client_index, {"failures": {request_id: cause}})
    return outputs


def take_off(get_output: Callable[..., Any], client: Any) -> Any:
    """In the front, as a step's outputs arrive. vLLM may then process them in several slices."""
    return _without_carriers(get_output(client))


async def take_off_async(get_output: Callable[..., Any], client: Any) -> Any:
    return _without_carriers(await get_output(client))


def _without_carriers(step: Any) -> Any:
    if carriers := [output for output in step.outputs if output.request_id == CARRIER]:
        _arrived.set(carriers)
        # vLLM would not process an empty list, so a step that has only rows keeps one carrier.
        step.outputs = [x for x in step.outputs if x.request_id != CARRIER] or carriers[:1]
    return step


def receive() -> Iterator[tuple[Packet | None, dict[str, str]]]:
    """Yields, once for each carrier of the step, its packet or its failed requests' causes."""
    if carriers := _arrived.get():
        _arrived.set(())
        yield from map(_open, carriers)


def _open(carrier: Any) -> tuple[Packet | None, dict[str, str]]:
    message, buffer = carrier.kv_transfer_params, carrier.routed_experts
    carrier.routed_experts = None  # vLLM holds its last outputs for as long as it is idle
    if "failures" in message:
        return None, message["failures"]
    try:
        header = _DECODER.decode(message["header"])
    except Exception:  # its requests are unknown, and fail when their tokens come without rows
        logger.exception("A packet of logits could not be read.")
        return None, {}
    try:
        return Packet(header, mailbox.own().collect(header.ticket) if header.ticket else buffer), {}
    except Exception as error:
        cause = f"its rows could not be opened ({error}). Check `ulimit -n` and free memory"
        return None, {each.request_id: cause for each in header.slices}


def _by_front(
    slices: list[Slice], requests: dict[str, Any], kept: dict[str, int], failed: dict[str, str]
) -> dict[int, list[Slice]]:
    """Generated rows follow the tokens that the scheduler kept: no draft or step past the end."""
    by_front = defaultdict(list)
    for each in slices:
        if each.first is None:
            each.count = min(each.count, kept.get(each.request_id, 0))
        if each.count and each.request_id in requests and each.request_id not in failed:
            by_front[requests[each.request_id].client_index].append(each)
    return by_front


def _post(buffer: NDArray[np.uint8], request: Any, consume: bool) -> str | None:
    if len(buffer) < mailbox.MIN_BYTES:
        return None
    spec = Spec.read(request.sampling_params)
    return mailbox.post(spec.mailbox, buffer, consume) if spec and spec.mailbox else None
