"""Methods that tests call inside a worker, through `collective_rpc`."""

import ctypes
import functools
import gc
import re
from pathlib import Path

import torch
from vllm import SamplingParams

from support.devices import LateStream
from vllm_logits.compute import device, views
from vllm_logits.compute.results import Results
from vllm_logits.compute.staging import CopyStream, Staging
from vllm_logits.memory import return_freed_memory
from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.frontend.assemble import Assembler
from vllm_logits.plugin.frontend.backlog import Backlog
from vllm_logits.plugin.frontend.row_buffer import RowBuffer
from vllm_logits.plugin.frontend.sequence_rows import SequenceRows
from vllm_logits.plugin.ipc.carrier import StepPackets
from vllm_logits.plugin.ipc.packet import Block, Packet
from vllm_logits.plugin.worker import batch_rows
from vllm_logits.plugin.worker.batch_rows import BatchRows
from vllm_logits.plugin.worker.selection import SelectedRows
from vllm_logits.plugin.worker.slots import LogitsRequest
from vllm_logits.plugin.worker.step import Step
from vllm_logits.plugin.worker.worker_state import ensure_state
from vllm_logits.request.spec import Spec

M_MMAP_THRESHOLD = -3


def status_bytes(name):
    return int(re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def live_objects():
    """Returns the type of each per-request or per-step object of ours that is still alive.

    A spec is a part of its `SamplingParams`, so it does not count while vLLM keeps those.
    """
    gc.unfreeze()
    gc.collect()
    kinds = (LogitsRequest, SelectedRows, BatchRows, Step, Results, StepPackets, Packet, Spec)
    kinds += (SequenceRows, RowBuffer, Block, Assembler, Backlog)
    everything = gc.get_objects()
    held = {id(Spec.read(each)) for each in everything if type(each) is SamplingParams}
    return [type(x).__name__ for x in everything if type(x) in kinds and id(x) not in held]


class Probes:
    def drop_scratch(self):
        if state := getattr(self.model_runner, "_logits", None):
            state.workspace.buffers.clear()

    def reset_peak_memory(self):
        self.drop_scratch()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self._baseline = torch.cuda.memory_allocated()
        else:
            # malloc then returns freed memory at once, so the peak counts only memory in use.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
            return_freed_memory()
            Path("/proc/self/clear_refs").write_text("5")
            self._baseline = status_bytes("VmRSS")

    def peak_memory(self):
        on_gpu = self.device.type == "cuda"
        peak = torch.cuda.max_memory_allocated() if on_gpu else status_bytes("VmHWM")
        return peak - self._baseline

    def head_rows(self):
        """Returns how many rows have gone through the LM head since the last call."""
        model = self.model_runner.model
        if not hasattr(self, "_head_rows"):
            compute_logits = model.compute_logits

            def counting(hidden):
                self._head_rows += len(hidden)
                return compute_logits(hidden)

            model.compute_logits, self._head_rows = counting, 0
        rows, self._head_rows = self._head_rows, 0
        return rows

    def computed_tokens(self):
        """Returns how many tokens the model has run on since the first call."""
        if not hasattr(self, "_computed"):
            self._computed, execute = 0, self.model_runner.execute_model

            def counting(scheduler_output, *args, **kwargs):
                self._computed += scheduler_output.total_num_scheduled_tokens
                return execute(scheduler_output, *args, **kwargs)

            self.model_runner.execute_model = counting
        return self._computed

    def held_requests(self):
        """Returns the ids of the requests that the plugin has state for, and those of vLLM."""
        state = self.model_runner._logits
        assert state.packets is None
        return sorted(state.slots.by_id), sorted(self.model_runner.req_states.req_id_to_index)

    def compare_stand_ins(self):
        """Starts comparing each kernel of the CPU fallback with the interpreted Triton original."""
        from support import stand_ins

        self._comparison = stand_ins.Comparison()

    def stand_in_report(self):
        return self._comparison.report()

    def live_objects(self):
        return live_objects()

    def forget_no_request(self):
        self.model_runner._logits.slots.remove = lambda request_id: None

    def preemptions(self):
        """Returns how many requests have been preempted since the last call."""
        runner = self.model_runner
        if not hasattr(self, "_preemptions"):
            finish_requests = runner.finish_requests

            def counting(scheduler_output):
                self._preemptions += len(scheduler_output.preempted_req_ids or ())
                finish_requests(scheduler_output)

            runner.finish_requests, self._preemptions = counting, 0
        count, self._preemptions = self._preemptions, 0
        return count

    def accepted_drafts(self, rows_at_once=None):
        """Returns the drafts accepted since the last call, and the most verifications in a step."""
        from vllm.v1.worker.gpu.spec_decode import rejection_sampler as module

        sampler = self.model_runner.rejection_sampler
        if not hasattr(self, "_drafts"):
            verify, whole_step = sampler._verify, sampler._verify_in_chunks

            def counting(*args):
                result = verify(*args)
                self._drafts[-1].append(int((result[2] - 1).clamp(min=0).sum()))
                return result

            def stepping(*args):
                self._drafts.append([])
                return whole_step(*args)

            sampler._verify, sampler._verify_in_chunks, self._drafts = counting, stepping, []
        module.get_max_chunk_logits = lambda vocab_size: rows_at_once or 10_000
        steps, self._drafts = self._drafts, []
        return sum(map(sum, steps)), max(map(len, steps), default=0)

    def force_fused_sampler(self):
        """Simulates the fused and unfused top-k and top-p, each breaking ties as on a GPU."""
        from support import samplers

        self._draws = samplers.Draws(self.model_runner.sampler)

    def draws(self):
        """Returns, for each step since the last call, whether it was fused and each support."""
        steps, self._draws.steps = self._draws.steps, []
        return steps

    def run_out_of_memory(self, where):
        """Makes our worker code fail: in chunks with a top_k of 13, or head calls of 13 or 22 rows.

        A call has 22 rows when a prompt of 13 tokens shares a chunk with one of 9.
        """
        owner, name = (
            (views, "apply_views") if where == "view" else (self.model_runner.model, where)
        )
        original = getattr(owner, name)

        def failing(first, *args):
            if 13 in first.top.counts if where == "view" else len(first) in (13, 22):
                raise torch.OutOfMemoryError("out of memory (simulated)")
            return original(first, *args)

        setattr(owner, name, failing)

    def fail_to_allocate(self, where):
        """Makes an upload to the device, or the result buffer, fail in the next step with rows."""
        owner, name = {"rows": (batch_rows, "upload"), "table": (views, "upload")}.get(
            where, (device, "host_buffer")
        )
        original = getattr(owner, name)

        def failing(*args):
            raise torch.OutOfMemoryError("out of memory (simulated)")

        def once(*args):
            setattr(owner, name, failing)
            try:
                return type(runner).sample(runner, *args)
            finally:
                if runner._logits.packets:
                    del runner.sample
                setattr(owner, name, original)

        runner = self.model_runner
        runner.sample = once

    def override_sample_logits(self):
        def own_product(self, hidden):
            return hidden @ weight.T

        state = self.model_runner.model_state
        weight = self.model_runner.model.lm_head.weight[: self.model_config.get_vocab_size()]
        state.__class__ = type("Own", (type(state),), {"compute_sample_logits": own_product})

    def hide_the_samplers_logits(self):
        sampler = self.model_runner.sampler
        sampler._sample_random = functools.partial(sampler._sample_random.__wrapped__, sampler)

    def load_head(self, factor):
        """Changes the head as RL trainers do, through the model's own loader."""
        model = self.model_runner.model
        weight = model.lm_head.weight[: self.model_config.get_vocab_size()] * factor
        model.load_weights([("lm_head.weight", weight)])

    def load_final_norm(self, factor):
        model = self.model_runner.model
        model.load_weights([("model.norm.weight", model.model.norm.weight * factor)])

    def halve_the_layers(self):
        """Makes the model give its layers for only half the tokens, as a sharded one would."""
        model = self.model_runner.model
        model.register_forward_hook(lambda _, args, out: (out[0], [x[::2] for x in out[1]]))

    def double_head(self):
        """Doubles this rank's shard of the LM head in place, bypassing the model's loader."""
        self.model_runner.model.lm_head.weight.data.mul_(2)

    def tamper_with_head(self, how):
        model = self.model_runner.model
        if how == "own product":
            model.compute_logits = lambda hidden: hidden @ model.lm_head.weight.T
        elif how == "forbidden token":
            original = model.compute_logits
            model.compute_logits = lambda h: original(h).index_fill(
                1, h.new_tensor(3).long(), -torch.inf
            )
        elif how == "half precision":
            original = model.compute_logits
            model.compute_logits = lambda hidden: original(hidden).half()
        elif how == "one rank's scale" and self.rank == 1:
            model.logits_processor.scale *= 2

    def act_as_if_in_engine_core(self, is_there):
        """A worker in another process cannot compute into a file, so the core copies its rows."""
        state = ensure_state(self.model_runner)
        state._is_in_engine_core, state.workspace.new_large_buffer = is_there, device.host_buffer

    def has_worked_for_logits(self):
        return "_logits" in vars(self.model_runner)

    def reserved_bytes(self):
        held = vars(self.model_runner).get("_logits_reserved")
        return 0 if held is None else held.nbytes

    def limit_copies(self, size):
        """Sets the budget for copies of raw logits, unless `size` is None. Returns the old one."""
        state = ensure_state(self.model_runner)
        before = state.budget.copies
        state.budget = state.budget._replace(copies=before if size is None else size)
        return before

    def reuse_the_heads_buffer(self):
        """Makes the LM head return the same buffer at each call, as GLM-5.3-Flash's does."""
        model, config = self.model_runner.model, self.model_config
        head = model.compute_logits
        buffer = torch.empty(256, config.get_vocab_size(), dtype=config.dtype, device=self.device)
        model.compute_logits = lambda hidden: buffer[: len(hidden)].copy_(head(hidden))

    def fuse_head_and_sampler(self):
        """Gives the runner logits of width 0 and greedy tokens, as DeepSeek-V4.1 does on ROCm."""
        runner = self.model_runner
        owner, method = versions.sample_logits_method(runner)
        head, sample, held = getattr(owner, method), runner.sampler.sample, []

        def fused_head(hidden):
            requests = runner._logits.slots.requests
            params = (each._request.sampling_params for each in filter(None, requests))
            if held or any(each.logprobs for each in params):  # Logprobs turn off the fusion.
                return head(hidden)
            held.append(head(hidden))
            return hidden.new_empty(len(hidden), 0)

        def fused_sample(*args, **kwargs):
            return (held[0].argmax(1), held[0]) if held else sample(*args, **kwargs)

        def step(*args):
            held.clear()
            return type(runner).sample(runner, *args)

        setattr(owner, method, fused_head)
        runner.sampler.sample, runner.sample = fused_sample, step

    def replace_adapter(self, name, number, path):
        """Reloads a LoRA adapter without telling the engine core, as verl does."""
        from vllm.lora.request import LoRARequest

        self.remove_lora(number)
        self.add_lora(LoRARequest(name, number, path))

    def scale_layer(self, factor, through_loader):
        """Scales one MLP matrix, and leaves the LM head unchanged."""
        model, name = self.model_runner.model, "model.layers.0.mlp.down_proj.weight"
        weight = model.get_parameter(name)
        if through_loader:
            model.load_weights([(name, weight * factor)])
        else:
            weight.data.mul_(factor)

    def use_small_ring(self, size):
        """Stages results in a new ring buffer, as on a GPU. Returns the bytes the old one sent."""
        workspace = ensure_state(self.model_runner).workspace
        stream = CopyStream(self.device) if self.device.type == "cuda" else LateStream()
        before, workspace.staging = workspace.staging, Staging(stream, size)
        return before and before.sent

    def corrupt(self, fault):
        """Makes rows wrong, in one way at a time, as another device or vLLM might."""
        logits, apply = vars(self).setdefault("_sound", (BatchRows.logits, views.apply_views))

        def misplaced(rows, *args):
            is_hit = fault == ("prompt rows" if rows.source == "prompt" else "sampled rows")
            is_hit |= fault == "processed rows" and rows.source == "processed"
            is_seeded = rows.segments.requests[0]._request.sampling_params.seed is not None
            is_hit |= fault == "unseeded rows" and rows.source == "output" and not is_seeded
            return logits(rows, *args).roll(int(is_hit), dims=int(rows.source != "prompt"))

        def inexact(*args):
            arrays = apply(*args)
            return arrays | {"logsumexp": arrays["logsumexp"] + 0.01 * (fault == "logsumexp")}

        BatchRows.logits, views.apply_views = misplaced, inexact
