"""Runs the harness's requests on an engine in this program."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lm_eval.models.utils import resolve_max_length

from vllm_logits.logits import Logits
from vllm_logits.scoring.engine import encoder_of, score_items
from vllm_logits.scoring.inputs import read_items
from vllm_logits.tokens import Input, Options, Tokens

_ALLOW_LONG = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
# With these, a model's limit is not the one in its files, or a drafter runs past the prompt.
_CHANGE_THE_LIMIT = ("hf_overrides", "disable_sliding_window", "speculative_config")


class OnEngine:
    """`max_length` is the most tokens that the model is given at once."""

    def __init__(
        self, model: str, tokenizer: Any, max_length: int | None, options: dict[str, Any]
    ) -> None:
        try:
            from vllm import LLM
        except ImportError as error:
            raise ImportError(
                f"A local engine needs vLLM ({error}). Install it, or use a server: give base_url, "
                "or --server to the command."
            ) from error

        limit = _own_limit(model, tokenizer, options)
        length = options.get("max_model_len") or max_length or limit
        # vLLM wants room for one token after a prompt. That token never enters the model.
        adds_room = isinstance(length, int) and limit is not None and 0 < length <= limit
        options = {"seed": torch.initial_seed() % 2**32} | options  # the harness has set that
        options["max_model_len"] = length + 1 if adds_room and length else length
        with _keeping_random_states(), _allowing_long(adds_room and length == limit):
            self._llm = LLM(model, **options)
        self.tokenizer = encoder_of(self._llm).texts.tokenizer
        room = self._llm.model_config.max_model_len - 1
        self.max_length: int = min(max_length or room, room)

    def tokenize(self, inputs: list[Input]) -> list[Tokens]:
        return list(map(encoder_of(self._llm), inputs))

    def score(self, contexts: list[list[int]], continuations: list[list[int]]) -> list[Logits]:
        items = read_items(contexts, continuations, None, {"top_k": 1}, Options())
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


def _own_limit(model: str, tokenizer: Any, options: dict[str, Any]) -> int | None:
    """None where only vLLM can say, or where one more token would change the values."""
    from transformers import AutoConfig

    source = {name: options[name] for name in ("revision", "trust_remote_code") if name in options}
    config = AutoConfig.from_pretrained(options.get("hf_config_path") or model, **source)
    # LongRoPE picks its frequencies by the engine's length.
    is_longrope = "longrope" in str(getattr(config.get_text_config(), "rope_parameters", None))
    is_unknown = is_longrope or any(map(options.get, _CHANGE_THE_LIMIT))
    return None if is_unknown else resolve_max_length(config, tokenizer)


@contextlib.contextmanager
def _keeping_random_states() -> Iterator[None]:
    """An engine in this process seeds them anew, and some tasks shuffle their choices later."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    yield
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)


@contextlib.contextmanager
def _allowing_long(is_needed: bool) -> Iterator[None]:
    if sets := is_needed and _ALLOW_LONG not in os.environ:
        os.environ[_ALLOW_LONG] = "1"
    try:
        yield
    finally:
        if sets:
            del os.environ[_ALLOW_LONG]
