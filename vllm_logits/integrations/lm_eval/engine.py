"""Runs the harness's requests on an engine in this program."""

import os
from typing import Any

from lm_eval.models.utils import resolve_max_length

from vllm_logits.logits import Logits
from vllm_logits.scoring.engine import score_items
from vllm_logits.scoring.inputs import read_items

_SEED = 1234  # that of the harness's own `vllm` back end
_ALLOW_LONG = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"


class OnEngine:
    """`max_length` is the most tokens that the model is given at once."""

    def __init__(
        self, model: str, tokenizer: Any, max_length: int | None, options: dict[str, Any]
    ) -> None:
        from transformers import AutoConfig

        try:
            from vllm import LLM
        except ImportError as error:
            raise ImportError(
                f"A local engine needs vLLM ({error}). Install it, or use a server: give base_url, "
                "or --server to the command."
            ) from error

        source = {
            name: options[name] for name in ("revision", "trust_remote_code") if name in options
        }
        config = AutoConfig.from_pretrained(options.get("hf_config_path") or model, **source)
        limit = resolve_max_length(config, tokenizer)
        given = options.get("max_model_len")
        is_set = isinstance(given, int) and given > 0  # and not left for vLLM to fit
        length = max_length or (given if is_set else None) or limit
        options = {"seed": _SEED, "max_model_len": length} | options
        # vLLM wants room for one token after a prompt. That token never enters the model.
        adds_room = options["max_model_len"] == length <= limit and _room_is_free(config, options)
        if adds_room:
            options["max_model_len"] = length + 1
        lifts_limit = adds_room and length == limit and _ALLOW_LONG not in os.environ
        if lifts_limit:
            os.environ[_ALLOW_LONG] = "1"
        try:
            self._llm = LLM(model, **options)
        finally:
            if lifts_limit:
                del os.environ[_ALLOW_LONG]
        self.max_length: int = min(length, self._llm.model_config.max_model_len - 1)

    def score(self, contexts: list[list[int]], continuations: list[list[int]]) -> list[Logits]:
        items = read_items(contexts, continuations, None, {"top_k": 1})
        return score_items(self._llm, items, progress=False)

    def generate(self, prompts: list[list[int]], options: dict[str, Any]) -> list[list[int]]:
        from vllm import SamplingParams

        # As on a server and in transformers, sampling starts from the model's own settings.
        params = SamplingParams(**self._llm.model_config.get_diff_sampling_param() | options)
        given = [{"prompt_token_ids": ids} for ids in prompts]
        answers = [each.outputs[0] for each in self._llm.generate(given, params, use_tqdm=False)]
        for answer in answers:
            if answer.finish_reason in ("abort", "error"):
                raise RuntimeError(f"The engine did not finish an answer: {answer.stop_reason}")
        return [list(answer.token_ids) for answer in answers]


def _room_is_free(config: Any, options: dict[str, Any]) -> bool:
    """LongRoPE picks its frequencies by the engine's length, and a drafter runs ahead."""
    rope = getattr(config.get_text_config(), "rope_parameters", None)
    return "longrope" not in str(rope) and not options.get("speculative_config")
