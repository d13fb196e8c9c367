"""Stands between one request's handler and the engine: adds the ask, and sees the outputs."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import torch

from vllm_logits.params import LogitsParams
from vllm_logits.plugin import legacy
from vllm_logits.plugin.front import admit, budget
from vllm_logits.plugin.front.results import GENERATED_ATTRIBUTES
from vllm_logits.plugin.front.settings import Settings
from vllm_logits.plugin.http import limits
from vllm_logits.plugin.http.gate import Exchange
from vllm_logits.plugin.http.metrics import metrics
from vllm_logits.plugin.spec import Spec
from vllm_logits.wire import PIECE_BYTES


class Tee:
    """Keeps each prompt's last output.

    Attributes:
        outputs: By prompt.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.outputs: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        self.outputs.append(None)
        results = self._engine.generate(prompt, params, *args, **kwargs)
        return self._follow(len(self.outputs) - 1, results)

    async def _follow(self, index: int, results: Any) -> AsyncGenerator[Any, None]:
        async with contextlib.aclosing(results):
            self.admit()
            async for output in results:
                self._see(index, output)
                yield output

    def admit(self) -> None:
        """A handler calls `generate` for every prompt before it starts any; this runs between."""

    def _see(self, index: int, output: Any) -> None:
        self.outputs[index] = output


class LogitsTee(Tee):
    """Also asks for logits, within the server's limits.

    Attributes:
        legacy_tables: By prompt, the tensors that belong in `prompt_logprobs`.
    """

    def __init__(
        self,
        engine: Any,
        exchange: Exchange,
        ask: LogitsParams,
        *,
        is_chat: bool,
        streamed: bool,
        score_only: bool,
    ) -> None:
        super().__init__(engine)
        self.exchange, self.ask, self.is_chat = exchange, ask, is_chat
        self.encoding = ask.encoding or "base64"
        self.legacy_tables: dict[int, torch.Tensor] = {}
        self._streamed, self._score_only = streamed, score_only
        self._prompts: list[Any] = []
        self._asked: list[tuple[Spec, int]] = []
        self._admitted = False
        exchange.cleanup.callback(self._forget)

    def generate(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        config = self._engine.vllm_config
        params.extra_args = {**(params.extra_args or {}), "logits": self.ask}
        self._prompts.append(prompt)
        with admit.refusing(self._engine.renderer, self._prompts):
            self._asked.append((admit.spec_for(prompt, params, config), params.n))
        return super().generate(prompt, params, *args, **kwargs)

    def admit(self) -> None:
        if self._admitted:
            return
        config = self._engine.vllm_config
        settings, copies = Settings.of(config), 1 if self.is_chat else self._asked[0][1]
        with admit.refusing(self._engine.renderer, self._prompts):
            size = limits.worst_case(self._asked, settings, self.encoding, self._streamed, copies)
            self.exchange.in_flight.reserve(size, settings)
            self.exchange.cleanup.callback(self.exchange.in_flight.release, size)
            budget.check_host_memory(self._asked, config)
        self.exchange.is_large = size > PIECE_BYTES
        self._admitted = True

    def _see(self, index: int, output: Any) -> None:
        entry = legacy.first_entry(output.prompt_logprobs) if self.ask.in_prompt_logprobs else None
        if entry is not None:  # vLLM's handler expects a number there
            self.legacy_tables[index] = entry.logprob
            entry.logprob = entry.logprob[0, -1].item()
            if self.ask.prompt is None:  # the table holds the same rows
                output.prompt_logits = None
        if output.prompt_logits is not None:
            metrics().rows.labels("prompt").inc(len(output.prompt_logits))
        for choice in output.outputs:
            if self._score_only:
                _drop_tokens(choice)
            for part in GENERATED_ATTRIBUTES:
                if getattr(self.ask, part) is not None:
                    metrics().rows.labels(part).inc(len(choice.token_ids))
        if not self._streamed:
            super()._see(index, output)

    def _forget(self) -> None:
        """Frees the rows at once, even if a reference cycle keeps the request's frames."""
        for output in filter(None, self.outputs):
            output.prompt_logits, output.outputs = None, []
        self.legacy_tables.clear()


def _drop_tokens(choice: Any) -> None:
    """vLLM always generates one token; `max_tokens=0` asked for none."""
    choice.text, choice.token_ids = "", []
    if choice.logprobs is not None:
        choice.logprobs = choice.logprobs[:0]
    if choice.finish_reason == "stop":
        choice.finish_reason, choice.stop_reason = "length", None
    for name in GENERATED_ATTRIBUTES.values():
        if (rows := getattr(choice, name)) is not None:
            setattr(choice, name, rows[:0])
