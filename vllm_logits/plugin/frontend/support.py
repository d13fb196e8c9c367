"""Refuses requests for logits in the engine modes that would give wrong rows."""

from typing import Any

from vllm_logits.checks import OptionError
from vllm_logits.plugin.compat import versions
from vllm_logits.request.spec import Spec
from vllm_logits.tokens import TokenError, media


def check_request(request: Any) -> None:
    if request.resumable:
        raise _unavailable(
            "with streaming input, where the prompt changes as the request runs. "
            "Send the whole prompt as one request."
        )


def check_media(request: Any, placeholders: list[int]) -> None:
    """Refuses token ids that have an image's placeholders but come without the image."""
    if not request.mm_features and request.prompt_embeds is None:
        try:
            media.check_no_placeholder(request.prompt_token_ids, placeholders)
        except TokenError as error:
            raise _unavailable(f"for this prompt. {error}", "logits.prompt") from None


def check_params(spec: Spec, params: Any) -> None:
    if "processed" in spec.parts and params.trace_decode_token_ids:
        why = "with trace_decode_token_ids, whose tokens are not drawn at all. Leave them out"
        raise _unavailable(f"{why}, or ask for output instead.", "logits.processed")


def check_lens(spec: Spec, config: Any, model_problem: str | None) -> None:
    """`model_problem` is what the workers found as they checked the final norm, if anything."""
    for part in spec.parts.values():
        if part.view.lens is not None:
            why = f"here: {model_problem}. Use another model" if model_problem else None
            if why := why or _why_no_own_head_call(config):
                option = f"logits.{part.option}.lens"
                raise _unavailable(f"{why}, or ask for layers instead.", option)


def check_engine(spec: Spec, config: Any) -> None:
    if versions.uses_older_runner(config):
        raise _unavailable(
            "with vLLM's V1 model runner, which this engine's settings select. "
            "Upgrade vLLM, or start the engine with VLLM_USE_V2_MODEL_RUNNER=1."
        )
    if config.model_config.is_diffusion:
        raise _unavailable(
            "from a diffusion model, whose tokens do not each come from one row of logits. "
            "Use an autoregressive model."
        )
    if spec.first_prompt_position is not None and (why := _why_no_prompt_rows(config)):
        raise _unavailable(f"{why}, or ask for output instead.", "logits.prompt")
    if "processed" in spec.parts and (why := _why_no_processed_rows(config)):
        raise _unavailable(f"{why}, or ask for output instead.", "logits.processed")


def _unavailable(why: str, option: str = "logits") -> OptionError:
    return OptionError(option, f"is not available {why}")


def _why_no_prompt_rows(config: Any) -> str | None:
    if config.model_config.is_encoder_decoder:
        return "from an encoder-decoder model, whose encoder has no head. Use a decoder-only model"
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
    return _why_no_own_head_call(config)


def _why_no_own_head_call(config: Any) -> str | None:
    if (lora := config.lora_config) is not None:
        targets, by_default = lora.target_modules, versions.lora_adapts_head_by_default(lora)
        if by_default if targets is None else "lm_head" in " ".join(targets):
            return (
                "while LoRA may adapt lm_head, which vLLM does for generated tokens only. "
                "Start the engine with LoRA target modules that leave out lm_head"
            )
    return None


def _why_no_processed_rows(config: Any) -> str | None:
    if config.parallel_config.enable_batch_sharded_sampling:
        return (
            "with batch-sharded sampling, where each rank processes only some requests. "
            "Start the engine without it"
        )
    speculation = config.speculative_config
    if speculation and (method := speculation.rejection_sample_method) not in ("standard", "block"):
        return (
            f"with rejection_sample_method={method!r}, which keeps drafts that the model's "
            "distribution would not. Use 'standard' or 'block'"
        )
    if config.watermark_config is not None:
        return "with a watermark, whose key takes part in each draw. Start the engine without one"
    return None
