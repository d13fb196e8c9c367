"""A fallback worker that makes a profiling run as it starts, as one on a GPU does."""

from vllm_logits.cpu.worker import FallbackWorker


class ProfilingWorker(FallbackWorker):
    def determine_available_memory(self):
        runner, self._head_calls = self.model_runner, []
        head = runner.model.compute_logits

        def watched(hidden):
            self._head_calls.append((len(hidden), self.reserved_bytes()))
            return head(hidden)

        runner.model.compute_logits = watched
        runner.profile_run()
        runner.model.compute_logits = head
        return super().determine_available_memory()

    def profiled_head_calls(self):
        """The rows of each, and the bytes that we were holding."""
        return self._head_calls
