"""What a dump must know of its model, before an engine has started or with none in this process."""

import contextlib
import dataclasses
import hashlib
import json
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vllm_logits.checks import VALUE_DTYPES
from vllm_logits.client import ServerError, discovery
from vllm_logits.client.backend import ServerBackend
from vllm_logits.dump.task import Task
from vllm_logits.files import FilePath
from vllm_logits.logits import dtype_name
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.scoring.backend import Backend
from vllm_logits.scoring.engine_backend import EngineBackend
from vllm_logits.tokens import Encoder, Input, TokenError, Tokens, media

_WEIGHT_FILES = ("config.json", "*.safetensors", "*.bin", "*.pt", "*.gguf")
_SAMPLE_BYTES, _SAMPLES = 1 << 16, 64
_SAMPLE_TEXT = "Is this text, with 12 digits and caf\xe9s,\n  split in the same way?"
_CHATS_IN_FLIGHT = 8


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model's identity, its sizes and its tokenizer.

    Attributes:
        encode: Runs `tokens/` on an input, here or on the server. It may raise a `TokenError`.
        threads: How many threads may call `encode` at once.
        placeholders: The ids that stand for images, video and audio.
        engine: Those of the engine's settings that change logits by more than rounding.
        backend: The model itself, if it was running before the dump began. Its weights may then
            differ from those in its files, so a resumed dump checks them.
    """

    name: str
    revision: str | None
    tokenizer: Any
    encode: Callable[[Input], Tokens]
    threads: int = 1
    placeholders: list[int]
    vocab_size: int
    hidden_size: int
    num_blocks: int
    max_model_len: int
    dtype: torch.dtype
    engine: dict[str, Any]
    backend: Backend | None = None

    @property
    def max_tokens(self) -> int:
        """The length of the longest prompt. vLLM needs room to generate one token after it."""
        return self.max_model_len - 1


def of_config(name: str, config: Any, kv_cache_dtype: str, chat_template: str | None) -> ModelInfo:
    """Takes vLLM's `ModelConfig`, and needs no engine."""
    encoder = chat_renderer.encoder_of_model(config, chat_template)
    # `hf_overrides` may be a function, of which only the name can be stored.
    overrides = getattr(config.hf_overrides, "__qualname__", config.hf_overrides or None)
    settings = {"dtype": dtype_name(config.dtype), "quantization": config.quantization}
    return ModelInfo(
        name=name,
        revision=revision_of(name, config.revision),
        tokenizer=encoder.texts.tokenizer,
        encode=encoder,
        placeholders=media.placeholder_ids(config.hf_config),
        vocab_size=config.get_vocab_size(),
        hidden_size=config.get_hidden_size(),
        num_blocks=config.get_total_num_hidden_layers(),
        max_model_len=config.max_model_len,
        dtype=config.dtype,
        engine=settings | {"kv_cache_dtype": kv_cache_dtype, "hf_overrides": overrides},
    )


def of_llm(llm: Any, task: Task) -> ModelInfo:
    config, cache = llm.model_config, llm.llm_engine.vllm_config.cache_config
    template = task.chat_template or llm.chat_template
    info = of_config(config.model, config, cache.cache_dtype, template)
    return dataclasses.replace(info, backend=EngineBackend(llm))


def of_client(server: ServerBackend, tokenizer: FilePath | None) -> ModelInfo:
    """Names the model after the place from which the server has loaded it."""
    facts, served_name = server.describe(), server.client.transport.model
    # vLLM lists the base model, and then its adapters. Dynamo describes only the one model.
    base, *adapters = facts.get("models") or [facts]
    card = discovery.find_card([base, *adapters], served_name) if served_name and adapters else base
    try:
        return of_server(server, card["root"], os.fspath(tokenizer or base["root"]))
    except OSError as error:
        raise ValueError(
            "Texts are tokenized here, and the model's tokenizer could not be loaded. Give its "
            f"name or its folder as tokenizer. {error}"
        ) from error


def of_server(server: ServerBackend, name: str, files: str) -> ModelInfo:
    """The server renders chats. Texts are tokenized here, by the tokenizer in `files`."""
    from transformers import AutoConfig, AutoTokenizer

    tokenizer, config = AutoTokenizer.from_pretrained(files), AutoConfig.from_pretrained(files)
    placeholders = media.placeholder_ids(config)
    encode_here, lock = Encoder(lambda: tokenizer, None, placeholders), threading.Lock()

    def encode(given: Input) -> Tokens:
        if given.is_chat():
            return server.tokenize([given])[0]
        with lock:
            return encode_here(given)

    with contextlib.suppress(ServerError, TokenError):  # A proxy may not pass the route.
        [there] = server.tokenize([Input(_SAMPLE_TEXT)])
        if there.ids.tolist() != encode(Input(_SAMPLE_TEXT)).ids.tolist():
            raise ValueError(
                f"The server splits a text into other tokens than {files}'s tokenizer does. Start "
                "it without --tokenizer, or run the dump on a local engine."
            )
    return ModelInfo(
        name=name,
        revision=revision_of(name, None),
        tokenizer=tokenizer,
        encode=encode,
        threads=_CHATS_IN_FLIGHT,
        placeholders=placeholders,
        vocab_size=server.vocab_size,
        hidden_size=config.get_text_config().hidden_size,
        num_blocks=getattr(config.get_text_config(), "num_hidden_layers", 0),
        max_model_len=server.max_model_len,
        dtype=VALUE_DTYPES.get(server.observed["dtype"], torch.float32),
        engine={"server": True},
        backend=server,
    )


def fingerprint(tokenizer: Any) -> str:
    """Returns a SHA-256 of the tokenizer's vocabulary."""
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()


def revision_of(model: str, requested: str | None) -> str | None:
    """Returns the commit of a model from the hub, or a checksum of samples of a folder's files."""
    if not Path(model).is_dir():
        from huggingface_hub import try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(model, "config.json", revision=requested)
        except ValueError:  # It is no name on the hub, but a folder on the server's machine.
            return None
        return Path(cached).parent.name if isinstance(cached, str) else requested
    digest = hashlib.sha256()
    for path in sorted(file for pattern in _WEIGHT_FILES for file in Path(model).glob(pattern)):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"files-{digest.hexdigest()[:16]}"
