"""The fallback's vLLM platform class, with its defaults and the features that it refuses."""

import functools
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform

from vllm_logits.cpu import unsupported

# Activation layers look these up when they are built, and then run their plain torch form.
# They get no implementation, so a call would raise rather than compute something wrong.
_NEVER_CALLED = (
    "fatrelu_and_mul",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "mul_and_silu",
    "silu_and_mul",
)


@functools.cache  # The cache also holds the library, without which torch drops the operators.
def _declare_operators() -> torch.library.Library:
    """Declares operators that vLLM looks up in its compiled CPU library, which the wheel lacks."""
    library = torch.library.Library("_C", "FRAGMENT")
    for name in _NEVER_CALLED:
        if not hasattr(torch.ops._C, name):
            library.define(f"{name}(Tensor! out, Tensor input) -> ()")
    # vLLM calls this to bind memory to a NUMA node, which the fallback leaves to the system.
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    return library


class FallbackPlatform(CpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # This decides only `dtype="auto"`. Most CPUs multiply 16-bit floats slowly.
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        _declare_operators()

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vllm_logits.cpu import stand_ins

        stand_ins.install()

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        unsupported(f"quantised models ({quant})", "Use the unquantised model, a GPU")

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.custom_ops = ["none"]  # Every layer then runs its plain torch form.
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # The parent's version tunes for compiled CPU kernels, and turns off async scheduling.
        # It is not called, so that the engine keeps the defaults that it has on a GPU.
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_logits.cpu.worker.FallbackWorker"
        if parallel.enable_dbo:
            unsupported("dual-batch overlap", "Turn it off, use a GPU")
        if (model := vllm_config.model_config) is None:
            return
        if (cache_dtype := vllm_config.cache_config.cache_dtype) != "auto":
            unsupported(
                f"a KV cache of type {cache_dtype}", "Leave kv_cache_dtype unset, use a GPU"
            )
        if model.use_mla:
            unsupported("latent attention (MLA)")
        # vLLM's flags miss recurrent layers in a model that it runs through transformers.
        layers = set(getattr(model.hf_text_config, "layer_types", None) or ())
        if model.is_hybrid or model.has_inner_state or layers & {"linear_attention", "conv"}:
            if not model.hf_text_config.model_type.startswith("qwen3_5"):
                unsupported("state-space or linear-attention layers, but for those of Qwen3.5")
            if vllm_config.speculative_config is not None:
                unsupported("speculation with linear attention", "Turn it off, use a GPU")
        if model.is_moe and parallel.enable_expert_parallel:
            unsupported("expert parallelism", "Turn it off, use a GPU")
        if model.is_encoder_decoder:
            unsupported("encoder-decoder models")

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from vllm_logits.cpu.backend import TorchBackend

        needs = attn_selector_config._asdict()
        if lacking := TorchBackend.validate_configuration(device_capability=None, **needs):
            unsupported(f"this model's attention ({'; '.join(lacking)})")
        return "vllm_logits.cpu.backend.TorchBackend"
