"""vLLM's CPU worker, with a KV cache that is small enough to leave memory for results."""

import logging
import os
from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_logits.memory import available_bytes
from vllm_logits.plugin.compat import versions

_GIB = 1 << 30
_SHARE_NODES = "VLLM_CPU_SIM_MULTI_NUMA"


class FallbackWorker(CPUWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # The parent wants a NUMA node for each data-parallel rank, unless this variable is set.
        # It cannot stay set, since vLLM's own check of the environment does not know it.
        was_set = _SHARE_NODES in os.environ
        os.environ.setdefault(_SHARE_NODES, "1")
        # Unless the cache has a size, the parent may demand that most of the memory is free.
        cache = vllm_config.cache_config
        size, cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes, _GIB
        try:
            super().__init__(vllm_config, *args, **kwargs)
        finally:
            cache.kv_cache_memory_bytes = size
            if not was_set:
                del os.environ[_SHARE_NODES]

    def init_device(self) -> None:
        # The parent advises preloading libraries that help only vLLM's compiled CPU kernels.
        logger = logging.getLogger(CPUWorker.__module__)
        logger.addFilter(lambda record: "LD_PRELOAD" not in record.getMessage())
        super().init_device()

    def determine_available_memory(self) -> int:
        # The parent would fill most of the host's memory, where results have to fit.
        if self.cache_config.kv_cache_memory_bytes is None:
            self.cache_config.kv_cache_memory_bytes = self._default_cache_bytes()
        return super().determine_available_memory()

    def _default_cache_bytes(self) -> int:
        if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            return int(gibibytes) * _GIB
        tokens = self.model_config.max_model_len
        longest_sequence = sum(
            spec.page_size_bytes * (tokens // spec.block_size + 2)
            for spec in versions.kv_cache_specs(self.model_runner)
        )
        full_batch = longest_sequence * self.scheduler_config.max_num_seqs
        wanted = max(longest_sequence * 3 // 2, min(_GIB, full_batch))
        return min(wanted, available_bytes() // 2)
