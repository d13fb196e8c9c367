"""Methods that tests call inside a worker, through `collective_rpc`."""

import re
from pathlib import Path

import torch


def _status_bytes(name):
    return int(re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


class Probes:
    def reset_peak_memory(self):
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self._baseline = torch.cuda.memory_allocated()
        else:
            Path("/proc/self/clear_refs").write_text("5")
            self._baseline = _status_bytes("VmRSS")

    def peak_memory(self):
        on_gpu = self.device.type == "cuda"
        peak = torch.cuda.max_memory_allocated() if on_gpu else _status_bytes("VmHWM")
        return peak - self._baseline

    def head_rows(self):
        """How many rows have gone through the head since the last call."""
        model = self.model_runner.model
        if not hasattr(self, "_head_rows"):
            compute_logits = model.compute_logits

            def counting(hidden):
                self._head_rows += len(hidden)
                return compute_logits(hidden)

            model.compute_logits, self._head_rows = counting, 0
        rows, self._head_rows = self._head_rows, 0
        return rows

    def held_requests(self):
        """The requests that the plugin holds state for, and those that vLLM does."""
        state = self.model_runner._logits
        assert state.delivery is None
        return sorted(state.wanted), sorted(self.model_runner.req_states.req_id_to_index)

    def compare_stand_ins(self):
        """From now on, run each of the fallback's kernels beside the interpreted original."""
        from support import stand_ins

        self._comparison = stand_ins.Comparison()

    def stand_in_report(self):
        return self._comparison.report()
