"""Stands between one request's handler and the engine: adds the ask, and sees the outputs."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from vllm_logits.outputs import GENERATED
from vllm_logits.plugin import admit
from vllm_logits.plugin.http import limits
from vllm_logits.plugin.http.metrics import metrics
from vllm_logits.plugin.http.middleware import ReplyWriter
from vllm_logits.request.options import LogitsParams
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import Destination, Spec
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
    """Also asks for logits, within the server's limits."""

    def __init__(
        self,
        engine: Any,
        writer: ReplyWriter,
        ask: LogitsParams,
        *,
        is_chat: bool,
        streamed: bool,
        score_only: bool,
    ) -> None:
        super().__init__(engine)
        self.writer, self.ask, self.is_chat = writer, ask, is_chat
        self.encoding = ask.encoding or "base64"
        self._destination: Destination = "stream" if streamed else "reply"
        self._score_only = score_only
        self._prompts: list[Any] = []
        self._asked: list[tuple[Spec, int]] = []
        self._admitted = False
        writer.cleanup.callback(self._forget)

    def generate(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        config = self._engine.vllm_config
        self._prompts.append(prompt)
        with admit.refusing(self._engine.renderer, self._prompts):
            length = admit.prompt_length(prompt)
            spec = admit.make_spec(params, length, config, self.ask, self._destination)
        self._asked.append((spec, params.n))
        return super().generate(prompt, admit.with_spec(params, spec), *args, **kwargs)

    def admit(self) -> None:
        if self._admitted:
            return
        config = self._engine.vllm_config
        settings, copies = Settings.of(config), 1 if self.is_chat else self._asked[0][1]
        with admit.refusing(self._engine.renderer, self._prompts):
            size = limits.worst_case(self._asked, settings, self.encoding, copies)
            self.writer.budget.reserve(size, settings)
            self.writer.cleanup.callback(self.writer.budget.release, size)
            admit.check_host_memory(self._asked, config)
        self.writer.is_large = size > PIECE_BYTES
        self._admitted = True

    def _see(self, index: int, output: Any) -> None:
        if output.prompt_logits is not None:
            metrics().rows.labels("prompt").inc(len(output.prompt_logits))
        for choice in output.outputs:
            if self._score_only:
                _drop_tokens(choice)
            for part in GENERATED:
                if getattr(self.ask, part) is not None:
                    metrics().rows.labels(part).inc(len(choice.token_ids))
        if self._destination == "reply":
            super()._see(index, output)

    def _forget(self) -> None:
        """Frees the rows at once, even if a reference cycle keeps the request's frames."""
        for output in filter(None, self.outputs):
            vars(output).clear()


def _drop_tokens(choice: Any) -> None:
    """vLLM always generates one token; `max_tokens=0` asked for none."""
    choice.text, choice.token_ids = "", []
    if choice.logprobs is not None:
        choice.logprobs = choice.logprobs[:0]
    if choice.finish_reason == "stop":
        choice.finish_reason, choice.stop_reason = "length", None
    for name in GENERATED.values():
        if (rows := getattr(choice, name)) is not None:
            setattr(choice, name, rows[:0])
