"""Importing this module imports what each engine would otherwise import for itself.

A process that is forked afterwards starts an engine in about a second. No general plugin is loaded
here, so each child still decides from its own `VLLM_PLUGINS` whether to load ours. This module is
only for the CPU fallback, since a process that has touched a GPU cannot fork.
"""

import gc
import importlib
import os
import sys

from support import interpreter

MODULES = (
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu.shm",  # It replaces torch's streams, which later modules bind on import.
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.transformers",
    "transformers.models.llama.modeling_llama",
    "compressed_tensors",
    "vllm_logits.cpu.stand_ins",
    "vllm_logits.cpu.worker",
)


def _hide_inherited_objects(freeze=gc.freeze):
    """Keeps a forked child's garbage collector away from the objects that the child inherited.

    vLLM collects garbage about ten times as an engine starts and stops, and unfreezes everything
    before the last few. Each pass over all the imported modules would take about a second. The
    child's own objects are never frozen, so a test that looks for leaks sees them all.
    """
    freeze()
    gc.freeze = gc.unfreeze = lambda: None


gc.disable()  # Collections would take a quarter of the time of these imports.
for name in MODULES:
    importlib.import_module(name)
gc.freeze()
gc.enable()

interpreter.speed_up()
os.register_at_fork(after_in_child=_hide_inherited_objects)
# Once torch has counted the GPUs, even as zero, it tells forked children that CUDA is unusable.
# vLLM would then start their engine cores and workers in new interpreters.
sys.modules["torch.cuda"]._is_in_bad_fork = lambda: False
# vLLM would start a new interpreter to inspect each model architecture.
sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda inspect: inspect()
