"""Offers our torch attention to vLLM. vLLM refuses any feature that is not declared here."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder

from vllm_logits.cpu import attention
from vllm_logits.cpu.errors import refuse


class TorchBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = ["auto"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["TorchAttention"]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type["BatchBuilder"]:
        return BatchBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


class Batch:
    """One step's requests. Layers with the same window share a plan."""

    def __init__(self, common: Any) -> None:
        self._query_starts = common.query_start_loc.numpy()
        self._seq_lens = common.seq_lens.numpy()[: common.num_reqs]
        self._block_table = common.block_table_tensor.numpy()
        self._plans: dict[int | None, list[attention.Tiles]] = {}

    def plan(self, block_size: int, window: int | None) -> list[attention.Tiles]:
        if window not in self._plans:
            self._plans[window] = attention.plan(
                self._query_starts, self._seq_lens, self._block_table, block_size, window
            )
        return self._plans[window]


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the parent
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        if common_attn_metadata.causal is not True:
            refuse("attention that is not causal")
        return Batch(common_attn_metadata)


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: torch.Tensor | None = None,
        **options: Any,
    ) -> None:
        if unknown := [name for name, value in options.items() if value is not None]:
            refuse(f"the attention option {', '.join(unknown)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self._window = sliding_window
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._scoring = attention.Scoring(float(scale), logits_soft_cap, slopes, sinks)

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        attention.store(kv_cache, key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        **fused_quantisation: None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # a profiling run, which has no cache
            return output.zero_()
        for tiles in attn_metadata.plan(kv_cache.shape[2], self._window):
            attention.attend(query, kv_cache, tiles, self._scoring, output)
        return output
