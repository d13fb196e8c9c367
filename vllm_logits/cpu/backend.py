"""Presents our torch attention as a vLLM backend. vLLM refuses features not declared here."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder

from vllm_logits.cpu import attention, unsupported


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
    def get_builder_cls() -> type["TorchMetadataBuilder"]:
        return TorchMetadataBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


class TorchMetadata:
    """Describes one step. Layers with the same block size and window share a `plan` of tiles."""

    def __init__(self, common: Any) -> None:
        starts, seq_lens = common.query_start_loc.numpy(), common.seq_lens.numpy()
        batch = starts, seq_lens[: common.num_reqs], common.block_table_tensor.numpy()
        self.plan = functools.cache(functools.partial(attention.plan, *batch))


class TorchMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # The parent's is abstract.
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> TorchMetadata:
        if common_attn_metadata.causal is not True:
            unsupported("attention that is not causal")
        return TorchMetadata(common_attn_metadata)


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
        sinks: Tensor | None = None,
        **options: Any,
    ) -> None:
        if unknown := [name for name, value in options.items() if value is not None]:
            unsupported(f"the attention option {', '.join(unknown)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self._window = sliding_window
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._scoring = attention.ScoreOptions(float(scale), logits_soft_cap, slopes, sinks)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        attention.store(kv_cache, key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: TorchMetadata | None,
        output: Tensor,
        **fused_quantisation: None,
    ) -> Tensor:
        if attn_metadata is None:  # This is a profiling run, which has no KV cache.
            return output.zero_()
        for tiles in attn_metadata.plan(kv_cache.shape[2], self._window):
            attention.attend(query, kv_cache, tiles, self._scoring, output)
        return output
