"""What a dump must know of its model before it scores anything."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from vllm_logits.tokens import Input, Tokens

_WEIGHT_FILES = ("config.json", "*.safetensors", "*.bin", "*.pt", "*.gguf")
_SAMPLE_BYTES, _SAMPLES = 1 << 16, 64


class Served(Protocol):
    """A server, which is there before the dump begins, and may change under it."""

    def observe(self) -> dict[str, Any]: ...

    def check_template(self) -> None: ...

    def waiting_aloud(self, say: Callable[[str], None]) -> AbstractContextManager[None]: ...

    def score(self, examples: Iterable[Any]) -> Iterator[Any]: ...


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """The model, wherever it runs.

    Attributes:
        encode: Runs `tokens/`, here or on the server, or raises a TokenError.
        placeholders: The ids that stand for images, video and sound.
        engine: The engine's settings that change logits by more than rounding.
        threads: How many may call `encode` at once.
        observed: What `server` showed of its model at the start.
    """

    name: str
    revision: str | None
    tokenizer: Any
    encode: Callable[[Input], Tokens]
    placeholders: list[int]
    vocab_size: int
    hidden_size: int
    max_model_len: int
    dtype: torch.dtype
    engine: dict[str, Any]
    threads: int = 1
    server: Served | None = None
    observed: dict[str, Any] | None = None

    @property
    def max_tokens(self) -> int:
        """vLLM always generates one."""
        return self.max_model_len - 1


def fingerprint(tokenizer: Any) -> str:
    """Returns a SHA-256 of the tokenizer's vocabulary."""
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()


def revision_of(model: str, requested: str | None) -> str | None:
    """The commit of a model from the hub. For a folder, a checksum of samples of its files."""
    if not Path(model).is_dir():
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(model, "config.json", revision=requested)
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
