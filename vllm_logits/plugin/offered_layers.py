"""Reads the setting `layers`, and refuses it on an engine whose layers might be wrong."""

import json
from typing import Any

from vllm_logits.checks import OptionError
from vllm_logits.plugin.compat import versions
from vllm_logits.request.layers import Available, counted_from_zero
from vllm_logits.request.settings import Settings

SETTING = "additional_config.logits.layers"
_EXAMPLE = json.dumps({"logits": {"layers": "all"}})
_HOW_TO_SET = f"as in --additional-config '{_EXAMPLE}', or with a list of layers in place of all."
# transformers says that these suit vLLM's Transformers back end, but they fail on it.
_FAIL_ON_BACK_END = ("gpt2", "gpt-sw3", "hrm_text")
_NONE = Available(
    (), None, f"but this engine offers none. Start it with the setting layers, {_HOW_TO_SET}"
)


def of(config: Any) -> Available:
    """Returns the layers that requests may ask for, in ascending order."""
    if not (given := Settings.of(config).layers):
        return _NONE
    num_blocks = config.model_config.get_total_num_hidden_layers()
    no_layer_0 = _why_no_layer_0(config.model_config)
    if isinstance(given, str):
        layers = list(range(bool(no_layer_0), num_blocks + 1))
    else:
        layers = sorted({counted_from_zero(SETTING, layer, num_blocks) for layer in given})
    if no_layer_0 and layers[0] == 0:
        raise OptionError(SETTING, f"names layer 0, {no_layer_0}")
    advice = f"but this engine offers {layers}. Add it to the setting layers, {_HOW_TO_SET}"
    if no_layer_0 and isinstance(given, str):  # No other layer can be missing.
        advice = no_layer_0
    return Available(layers, num_blocks, advice)


def _why_no_layer_0(model: Any) -> str | None:
    if not versions.copies_layer_0():
        return "which vLLM gives reliably only from 0.35 on. Upgrade vLLM, or leave that layer out."
    # vLLM's DeepSeek and Kimi have taps of their own, which fail or are overwritten at layer 0.
    text = model.hf_text_config
    has_own_taps = getattr(text, "kv_lora_rank", None) or text.model_type == "deepseek"
    if has_own_taps and not model.using_transformers_backend():
        return "which vLLM does not give for DeepSeek or with latent attention. Leave it out."
    return None


def check_engine(config: Any) -> None:
    """Runs before the model loads. `worker/layer_taps.py` then checks the model itself."""
    if not of(config).layers:
        return
    from vllm.model_executor.model_loader.utils import get_model_cls
    from vllm.model_executor.models.interfaces import supports_eagle3

    for is_wrong, why in _unsupported_modes(config):
        if is_wrong:
            raise OptionError(SETTING, f"is not available {why}, or leave out layers.")
    if not supports_eagle3(model_class := get_model_cls(config.model_config)):
        raise no_taps(model_class, config.model_config)


def no_taps(model_class: type, model_config: Any) -> OptionError:
    """Returns the error for a model that does not give its layers, with a way out if it has one."""
    from transformers import MODEL_MAPPING

    advice = "Leave out layers."
    in_transformers = MODEL_MAPPING.get(type(model_config.hf_config), None)
    is_portable = getattr(in_transformers, "is_backend_compatible", bool)()
    is_portable &= model_config.hf_config.model_type not in _FAIL_ON_BACK_END
    if is_portable and not model_config.using_transformers_backend():
        advice = 'Start the engine with model_impl="transformers" (--model-impl transformers).'
    problem = f"needs the states of each layer, which vLLM's {model_class.__name__} does not give."
    return OptionError(SETTING, f"{problem} {advice}")


def _unsupported_modes(config: Any) -> list[tuple[Any, str]]:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    text, without = model.hf_text_config, "Start the engine without it"
    return [
        (
            config.speculative_config is not None,
            f"with speculative decoding, whose drafters use the same taps. {without}",
        ),
        (
            parallel.pipeline_parallel_size > 1,
            "with pipeline parallelism, where the layers are on different ranks. Use tensor "
            "parallelism",
        ),
        (
            parallel.prefill_context_parallel_size > 1,
            f"with prefill context parallelism, where a rank has only some tokens. {without}",
        ),
        (
            versions.has_sequence_parallel_pass(config) or parallel.use_sequence_parallel_moe,
            f"with sequence parallelism, where a rank has only some tokens. {without}",
        ),
        (
            parallel.use_ubatching,
            f"with dual-batch overlap, which runs two passes through the taps at once. {without}",
        ),
        (
            cache.kv_sharing_fast_prefill,
            f"with kv_sharing_fast_prefill, which skips layers for prompt tokens. {without}",
        ),
        (
            versions.uses_older_runner(config),
            "with vLLM's V1 model runner. Start the engine with VLLM_USE_V2_MODEL_RUNNER=1",
        ),
        (
            model.runner_type != "generate" or model.is_diffusion or model.is_encoder_decoder,
            "from a pooling, diffusion or encoder-decoder model. Use a decoder that generates",
        ),
        (
            (getattr(text, "hc_mult", None) or 1) > 1 or getattr(text, "attn_res_block_size", None),
            "from a model that mixes several residual streams. Use another model",
        ),
    ]
