"""What the plugin keeps between steps. It is stored as an attribute of vLLM's model runner."""

from typing import Any

from vllm_logits.compute.budget import Budget
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.staging import CopyStream, Staging
from vllm_logits.plugin.ipc import mailbox
from vllm_logits.plugin.ipc.carrier import StepPackets
from vllm_logits.plugin.worker.slots import Slots
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import Spec


class WorkerState:
    """Each rank of the last pipeline stage creates one at the first request for logits.

    Attributes:
        is_output_rank: Whether this rank's output reaches a scheduler.
        is_tensor_parallel: Whether other ranks take part in each call of the LM head.
        is_mirrored: Whether each rank runs a scheduler of its own, and all must stay in sync.
        is_warm: Whether the kernels have been compiled.
        packets: The current step's results, from `sample` until `sample_tokens` returns.
    """

    def __init__(self, runner: Any) -> None:
        from vllm.distributed import get_pcp_group, get_tp_group

        self.slots = Slots(runner.req_states.max_num_reqs)
        self.packets: StepPackets | None = None
        self.is_warm = False
        executor = runner.parallel_config.distributed_executor_backend
        self._is_in_engine_core = executor == "uni"
        tensor, context = get_tp_group(), get_pcp_group()
        # Under torchrun, as RL trainers use it, every rank runs the whole engine.
        launched = executor == "external_launcher"
        self.is_output_rank = launched or tensor.rank_in_group == context.rank_in_group == 0
        self.is_tensor_parallel = tensor.world_size > 1
        self.is_mirrored = launched and tensor.world_size * context.world_size > 1
        self.budget, self.workspace = Budget.of(Settings.of(runner.vllm_config)), Workspace()
        if runner.device.type == "cuda":
            self.workspace.staging = Staging(CopyStream(runner.device), self.budget.in_transit)

    def add_request(self, slot: int, request: Any, spec: Spec) -> None:
        self.slots.add(slot, request, spec)
        if self._is_in_engine_core and mailbox.is_elsewhere(spec.mailbox):
            self.workspace.new_large_buffer = mailbox.new_buffer


def state_of(runner: Any) -> WorkerState | None:
    return vars(runner).get("_logits")


def ensure_state(runner: Any) -> WorkerState:
    if state_of(runner) is None:
        runner._logits = WorkerState(runner)
    return runner._logits
