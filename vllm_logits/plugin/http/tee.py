"""Stands between one request's handler and the engine: adds the ask, and sees the outputs."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from vllm_logits.outputs import GENERATED
from vllm_logits.plugin.frontend import admit
from vllm_logits.plugin.http.ask import Ask
from vllm_logits.plugin.http.writer import ReplyWriter
from vllm_logits.plugin.serving import access, limits
from vllm_logits.plugin.serving.metrics import metrics
from vllm_logits.protocol.wire import PIECE_BYTES
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import Destination, Spec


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
        lists_prompts: Whether the route takes several prompts, and so has each one's fields in
            its choices. The others have them at the top of the reply.
        prompts: As rendered for the engine.
    """

    def __init__(
        self,
        engine: Any,
        writer: ReplyWriter,
        ask: Ask,
        *,
        lists_prompts: bool,
        streamed: bool,
        score_only: bool,
        is_trusted: bool,
    ) -> None:
        super().__init__(engine)
        self.writer, self.lists_prompts = writer, lists_prompts
        self.encoding = ask.shared.encoding or "base64"
        self.hides_reasoning = ask.hides_reasoning
        self.prompts: list[Any] = []
        self._ask, self._score_only = ask, score_only
        self._generated = [part for part in GENERATED if getattr(ask.shared, part) is not None]
        self._destination: Destination = "stream" if streamed else "reply"
        check = None if is_trusted else access.check_untrusted
        self._maker = admit.SpecMaker(engine.vllm_config, self._destination, check_caller=check)
        self._asked: list[tuple[Spec, int]] = []
        self._admitted = False
        writer.cleanup.callback(self._forget)

    def generate(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        index = len(self.prompts)
        self.prompts.append(prompt)
        with admit.refusing(self._engine.renderer, self.prompts):
            length, ask = admit.prompt_length(prompt), self._ask.of_prompt(index)
            spec = self._maker.make(params, length, ask)
        self._asked.append((spec, params.n))
        params = admit.with_spec(params, spec)
        params.detokenize &= self._ask.wants_text
        return super().generate(prompt, params, *args, **kwargs)

    def admit(self) -> None:
        if self._admitted:
            return
        config = self._engine.vllm_config
        settings, copies = Settings.of(config), self._asked[0][1] if self.lists_prompts else 1
        with admit.refusing(self._engine.renderer, self.prompts):
            self._ask.check_num_prompts(len(self.prompts))
            size = limits.worst_case(
                self._asked,
                settings,
                self.encoding,
                copies,
                offers_binary=self.encoding != "binary",
            )
            self.writer.budget.reserve(size, settings)
            self.writer.cleanup.callback(self.writer.budget.release, size)
            limits.check_host_memory(self._asked, config)
        self.writer.is_large = size > PIECE_BYTES
        self._admitted = True

    def _see(self, index: int, output: Any) -> None:
        if (rows := output.prompt_logits) is not None:
            metrics().rows["prompt"].inc(len(rows))
        for choice in output.outputs:
            if self._score_only:
                _drop_tokens(choice)
            for part in self._generated:
                metrics().rows[part].inc(len(choice.token_ids))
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
