"""The `teacher_client` of TRL's server trainers."""

import contextlib
import importlib
import inspect
import math
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, Self
from unittest import mock

import torch
from transformers import ProcessorMixin, Trainer

from vllm_logits.checks import is_integer, refuse
from vllm_logits.client import Client
from vllm_logits.client.address import api_url
from vllm_logits.client.backend import ServerBackend
from vllm_logits.integrations.trl.remote_teacher import check_student
from vllm_logits.logits import Logits
from vllm_logits.scoring.arguments import read_prompts
from vllm_logits.scoring.scorer import score_all

_KEYS = ("logprobs", "logprob_token_ids", "actual_logprobs", "actual_token_ids")


class TeacherClient:
    """Takes the place of TRL's `VLLMClient`. Unlike that, it applies the trainer's temperature.

    Args:
        base_url: The URL of the teacher's `vllm serve`.
        api_key: The server's `--api-key`.
        **options: The other arguments of `Client`.

    Attributes:
        model: The served name or LoRA adapter that scores, or None for the server's own model.
            It may be set between calls, as SDFT and SDPO do.
    """

    def __init__(self, base_url: str, api_key: str | None = None, **options: Any) -> None:
        self._url = api_url(base_url)  # This has no password, so it may be printed.
        self._first = self._server = ServerBackend(Client(base_url, api_key, **options))
        self.model: str | None = options.get("model")
        self._watched_model = self.model
        self._checked_tokenizer: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "model" and not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(
                f"Setting {name} on a TeacherClient would have no effect. Only model can be set; "
                "give the options of Client as you make it."
            )
        super().__setattr__(name, value)

    def get_sequence_logprobs(
        self,
        sequences: Sequence[Sequence[int]],
        prompt_lengths: Sequence[int],
        top_logprobs: int = 100,
        temperature: float = 1.0,
        chunk_size: int = 0,
        max_concurrent_requests: int = 4,
    ) -> dict[str, list[Any]]:
        """Returns the top log-probabilities, and the token's own, at each token after a prompt.

        `chunk_size` and `max_concurrent_requests` limit the sequences in flight to their product.
        """
        if not is_integer(top_logprobs) or top_logprobs < 0:
            refuse("top_logprobs", "an integer of 0 or more", top_logprobs)
        if len(prompt_lengths) != len(sequences) or not all(
            is_integer(length) and 0 <= length <= len(ids)
            for ids, length in zip(sequences, prompt_lengths, strict=True)
        ):
            refuse("prompt_lengths", "for each sequence, from 0 to its length", prompt_lengths)
        self._follow_model()
        self._check_trainer()
        top_k = min(top_logprobs, self._server.vocab_size) or None
        view = {"top_k": top_k, "temperature": temperature}
        # Nothing predicts a sequence's first token.
        starts = [max(1, length) for length in prompt_lengths]
        wanted = [index for index, ids in enumerate(sequences) if starts[index] < len(ids)]
        step = max(1, chunk_size * max_concurrent_requests if chunk_size > 0 else len(wanted))
        rows: dict[int, Logits] = {}
        for first in range(0, len(wanted), step):
            indexes = wanted[first : first + step]
            prompts = [sequences[index][: starts[index]] for index in indexes]
            completions = [sequences[index][starts[index] :] for index in indexes]
            scored = score_all(self._server, read_prompts(prompts, completions, None, view))
            rows.update(zip(indexes, scored, strict=True))
        results = [
            _as_lists(rows.get(index), ids[length:], top_logprobs)
            for index, (ids, length) in enumerate(zip(sequences, prompt_lengths, strict=True))
        ]
        return {key: [result[number] for result in results] for number, key in enumerate(_KEYS)}

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[Self]:
        """Makes a trainer that is created in this block use this client, in place of TRL's.

        TRL's client needs vLLM on this machine, and cannot send an API key.
        """

        def connect(base_url: str, **_: Any) -> TeacherClient:
            if (url := api_url(base_url)) != self._url:
                raise ValueError(
                    f"The trainer's config names the server {url}, and this TeacherClient is "
                    f"for {self._url}. Give both the same URL."
                )
            self._check_trainer()
            return self

        # The student's generation must keep the real class. Its module binds that on import.
        importlib.import_module("trl.generation.vllm_generation")
        with mock.patch("trl.generation.vllm_client.VLLMClient", connect):
            yield self

    def _follow_model(self) -> None:
        """Switches to `self.model`, unless the server has restarted with other weights."""
        if (name := self.model) != self._watched_model:
            self._first.check_after_restart()
            server = ServerBackend(self._first.client.with_options(model=name))
            self._first.check_after_restart()  # `server` trusts whatever model it has just met.
            self._server, self._watched_model = server, name

    def _check_trainer(self) -> None:
        tokenizer = _tokenizer_of_caller()
        if tokenizer is not None and tokenizer is not self._checked_tokenizer:
            check_student(self._server, tokenizer)
            self._checked_tokenizer = tokenizer


def _tokenizer_of_caller() -> Any:
    """Returns the tokenizer of the nearest trainer on the call stack, if there is one.

    TRL hands its client only a URL and token ids, so there is no other way to see it.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            # IW-OPD makes its client before it has set the attribute.
            found = getattr(trainer, "processing_class", frame.f_locals.get("processing_class"))
            return found.tokenizer if isinstance(found, ProcessorMixin) else found
    return None


def _as_lists(rows: Logits | None, ids: Sequence[int], width: int) -> list[Any]:
    """Returns a sequence's lists, in the order of `_KEYS`. As in TRL, padding is -inf and id 0."""
    top, top_ids = torch.full((len(ids), width), -math.inf), torch.zeros(len(ids), width).int()
    actual = torch.full((len(ids), 1), -math.inf)
    if rows is not None:
        actual[-len(rows) :, 0] = rows.target_logprobs
        if rows.top_ids is not None and (values := rows.top_logprobs) is not None:
            top[-len(rows) :, : values.shape[1]] = values
            top_ids[-len(rows) :, : values.shape[1]] = rows.top_ids
        if actual.isnan().any():
            raise RuntimeError(
                "The teacher's logits are NaN. If it is served in float16, serve it in bfloat16."
            )
    return [*(x.numpy().tolist() for x in (top, top_ids, actual)), [[int(each)] for each in ids]]
