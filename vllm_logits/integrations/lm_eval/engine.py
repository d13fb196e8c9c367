"""Starts an engine for the harness, in this program."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lm_eval.models.utils import resolve_max_length

from vllm_logits.scoring.engine_backend import EngineBackend

_ALLOW_LONG = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
# These options change the model's limit, or add a draft model that runs past the prompt's end.
_CHANGE_THE_LIMIT = ("hf_overrides", "disable_sliding_window", "speculative_config")


def start(
    model: str, tokenizer: Any, max_length: int | None, options: dict[str, Any]
) -> EngineBackend:
    """Starts an engine that takes prompts of `max_length` tokens, or the model's whole length."""
    try:
        from vllm import LLM
    except ImportError as error:
        raise ImportError(
            f"A local engine needs vLLM ({error}). Install it, or use a server: give base_url, "
            "or --server to the command."
        ) from error

    limit = _own_limit(model, tokenizer, options)
    length = options.get("max_model_len") or max_length or limit
    # vLLM needs room for one token after a prompt. That token never enters the model, so the
    # engine's length may safely be one past the model's limit.
    adds_room = isinstance(length, int) and limit is not None and 0 < length <= limit
    options = {"seed": torch.initial_seed() % 2**32} | options  # The harness has seeded torch.
    options["max_model_len"] = length + 1 if adds_room and length else length
    with _keeping_random_states(), _allowing_long(adds_room and length == limit):
        return EngineBackend(LLM(model, **options))


def _own_limit(model: str, tokenizer: Any, options: dict[str, Any]) -> int | None:
    """Returns the model's maximum length, or None if it is not safe to go one token past that."""
    from transformers import AutoConfig

    source = {name: options[name] for name in ("revision", "trust_remote_code") if name in options}
    config = AutoConfig.from_pretrained(options.get("hf_config_path") or model, **source)
    # LongRoPE picks its frequencies by the engine's length.
    is_longrope = "longrope" in str(getattr(config.get_text_config(), "rope_parameters", None))
    is_unknown = is_longrope or any(map(options.get, _CHANGE_THE_LIMIT))
    return None if is_unknown else resolve_max_length(config, tokenizer)


@contextlib.contextmanager
def _keeping_random_states() -> Iterator[None]:
    """Restores the global generators. An engine reseeds them, and tasks shuffle with them later."""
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
