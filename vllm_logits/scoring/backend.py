"""The interface through which `score`, `dump`, `eval` and the TRL teachers run a model."""

import contextlib
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from vllm_logits.head import Head
from vllm_logits.logits import Logits
from vllm_logits.request.options import View
from vllm_logits.scoring.arguments import Windows
from vllm_logits.scoring.identity import Observed
from vllm_logits.scoring.plan import Prefill
from vllm_logits.tokens import Input, Tokens

# The error with which one request was refused. It is yielded in place of that request's result, and
# not raised, because the other requests go on.
Refusal = Exception
# `SamplingParams` and `/v1/completions` both take these options, which choose how to draw a token.
SAMPLING_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class Generation(NamedTuple):
    """A request for one answer.

    Attributes:
        sampling: Options that both `SamplingParams` and `/v1/completions` take, `max_tokens` among
            them. The others default to the model's `generation_config.json`.
        view: What to return of the logits behind each generated token, if anything.
    """

    token_ids: list[int]
    sampling: dict[str, Any]
    view: View | None = None


class Answer(Protocol):
    """What vLLM's `CompletionOutput` and our client's `Choice` have in common."""

    token_ids: list[int]
    finish_reason: str | None
    logits: Logits | None


class Backend(Protocol):
    """A model that runs in this program or behind a server.

    `prefill` and `generate` take requests only as the model has room for them, and yield one result
    for each, in order. Closing the generator aborts the requests that are still running. A failure
    that is no request's fault is raised.
    """

    max_model_len: int
    vocab_size: int

    def tokenize(self, inputs: Sequence[Input]) -> list[Tokens]:
        """Runs `tokens/` with the model's own tokenizer and chat template."""

    def prefill(self, requests: Iterable[Prefill]) -> Generator[Logits | Refusal]:
        """Yields the prompt rows of each request."""

    def generate(self, requests: Iterable[Generation]) -> Generator[Answer | Refusal]:
        """Yields the answer to each request."""

    def head(self) -> Head:
        """Returns the model's LM head."""

    def observe(self) -> Observed:
        """Returns the facts by which `identity.difference` tells this model from another."""

    def check_prompts(self, prompts: list[tuple[Tokens, View]], windows: Windows | None) -> None:
        """Refuses what the model is known to refuse, before any of these prompts runs."""
        return

    def check_unchanged(self) -> None:
        """Raises an error if the model has been replaced since this object was made.

        Any thread may call this. An engine in this program cannot change during a job.
        """
        return

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which Ctrl-C also ends the calls that other threads are making."""
        return contextlib.nullcontext()
