"""What the plugin keeps in a worker. It hangs on vLLM's model runner."""

from typing import Any

import torch

from vllm_logits.compute.device import Workspace
from vllm_logits.compute.staging import CopyStream, Staging
from vllm_logits.plugin.carrier import StepPackets
from vllm_logits.plugin.selection import AskingRequest


class WorkerState:
    """One for each last-stage rank.

    Attributes:
        is_output_rank: Whether this rank's output reaches a scheduler.
        is_tensor_parallel: Whether other ranks take part in each call of the head.
        is_mirrored: Whether each rank runs a scheduler of its own, and all must stay the same.
        packets: The step's, between `sample` and the end of `sample_tokens`.
        reserved: Memory that is held only while vLLM sizes its KV cache.
        trouble: Why no rows can be computed, if that was found as the engine started.
    """

    def __init__(self, runner: Any) -> None:
        from vllm.distributed import get_pcp_group, get_tp_group

        self.requests: dict[str, AskingRequest] = {}
        self.packets: StepPackets | None = None
        self.reserved: torch.Tensor | None = None
        self.trouble: str | None = None
        self.is_rehearsed = False
        tensor, context = get_tp_group(), get_pcp_group()
        # Under torchrun, as RL trainers use it, every rank runs the whole engine.
        launched = runner.parallel_config.distributed_executor_backend == "external_launcher"
        self.is_output_rank = launched or tensor.rank_in_group == context.rank_in_group == 0
        self.is_tensor_parallel = tensor.world_size > 1
        self.is_mirrored = launched and tensor.world_size * context.world_size > 1
        is_cuda = runner.device.type == "cuda"
        self.workspace = Workspace(Staging(CopyStream(runner.device)) if is_cuda else None)


def state_of(runner: Any) -> WorkerState | None:
    return vars(runner).get("_logits")


def made_state(runner: Any) -> WorkerState:
    if state_of(runner) is None:
        runner._logits = WorkerState(runner)
    return runner._logits
