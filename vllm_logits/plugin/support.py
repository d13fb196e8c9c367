"""The engine modes in which rows would be wrong, and are refused instead."""

from typing import Any

from vllm_logits.params import OptionError
from vllm_logits.plugin.spec import PROMPT_PARTS, Spec


def check_request(request: Any) -> None:
    if request.resumable:
        raise OptionError(
            "logits",
            "is not available with streaming input, where the prompt changes as the request "
            "runs. Send the whole prompt as one request.",
        )


def check_engine(spec: Spec, config: Any) -> None:
    if config.model_config.is_diffusion:
        raise OptionError(
            "logits",
            "is not available from a diffusion model, whose tokens do not each come from one "
            "row of logits. Use an autoregressive model.",
        )
    if any(part in spec.views for part in PROMPT_PARTS) and (why := _why_no_prompt_rows(config)):
        raise OptionError("logits.prompt", f"is not available {why}, or ask for output only.")


def _why_no_prompt_rows(config: Any) -> str | None:
    if config.cache_config.kv_sharing_fast_prefill:
        return (
            "with kv_sharing_fast_prefill, which skips the last layers for prompt tokens. "
            "Start the engine without it"
        )
    replays = hasattr(config.model_config.hf_text_config, "kv_source_layer_ids")
    if replays and config.cache_config.swa_bounded_replay:
        return (
            "with this model's bounded replay, which skips the last layers for most prompt "
            "tokens. Start the engine with --no-swa-bounded-replay"
        )
    if (lora := config.lora_config) is not None:
        targets = lora.target_modules
        if lora.enable_embedding_modules if targets is None else "lm_head" in " ".join(targets):
            return (
                "while LoRA may adapt lm_head, which vLLM does for generated tokens only. "
                "Start the engine with LoRA target modules that leave out lm_head"
            )
    return None
