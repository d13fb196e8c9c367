"""Stand-ins for a handler's `engine_client`, which see the prompts and outputs of one request."""

from collections.abc import AsyncGenerator
from typing import Any

from vllm_logits.plugin.frontend import admit
from vllm_logits.plugin.http.options import HttpOptions
from vllm_logits.plugin.http.writer import ReplyWriter
from vllm_logits.plugin.serving import access, limits
from vllm_logits.plugin.serving.encoding import generated_fields
from vllm_logits.plugin.serving.metrics import metrics
from vllm_logits.protocol.wire import PIECE_BYTES
from vllm_logits.request.settings import Settings
from vllm_logits.request.spec import Destination, Spec


class Interceptor:
    """Passes every call on to the engine, and records each prompt's last output in `outputs`."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.outputs: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        self.outputs.append(None)
        results = self._engine.generate(prompt, params, *args, **kwargs)
        return self._follow(len(self.outputs) - 1, results)

    async def _follow(self, index: int, results: Any) -> AsyncGenerator[Any]:
        try:
            self.admit()
            async for output in results:
                self._record(index, output)
                yield output
        except BaseException:
            await results.aclose()  # This makes vLLM abort the request.
            raise

    def admit(self) -> None:
        """Lets a subclass check the request as a whole, before any prompt runs. vLLM's handlers
        call `generate` for all the prompts before they start the first of those generators.
        """

    def _record(self, index: int, output: Any) -> None:
        self.outputs[index] = output


class LogitsInterceptor(Interceptor):
    """Also adds the logits options to each prompt, and enforces the server's limits."""

    def __init__(self, engine: Any, writer: ReplyWriter, options: HttpOptions, is_trusted: bool):
        super().__init__(engine)
        self.writer, self.options = writer, options
        self.prompts: list[Any] = []  # These are in the form that vLLM renders for the engine.
        destination: Destination = "stream" if options.is_streamed else "reply"
        check = None if is_trusted else access.check_untrusted
        self._maker = admit.SpecMaker(engine.vllm_config, destination, check_caller=check)
        self._specs: list[tuple[Spec, int]] = []  # Each prompt's spec is paired with its `n`.
        self._is_admitted = False
        writer.cleanup.callback(self._free_outputs)

    def generate(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        self.prompts.append(prompt)
        with admit.refusing(self._engine.renderer, self.prompts):
            options = self.options.of_prompt(len(self.prompts) - 1)
            spec = self._maker.make_or_reuse(params, admit.prompt_length(prompt), options)
        self._specs.append((spec, params.n))
        params = admit.with_spec(params, spec)
        params.detokenize &= self.options.wants_text
        return super().generate(prompt, params, *args, **kwargs)

    def admit(self) -> None:
        if self._is_admitted:
            return
        config, encoding = self._engine.vllm_config, self.options.encoding
        settings = Settings.of(config)
        copies = self._specs[0][1] if self.options.lists_prompts else 1
        with admit.refusing(self._engine.renderer, self.prompts):
            self.options.check_num_prompts(len(self.prompts))
            size = limits.check_reply_size(self._specs, settings, encoding, copies, has_binary=True)
            limits.BUDGET.reserve(size, settings, self.writer.cleanup)
            limits.check_host_memory(self._specs, config)
        self.writer.is_large = size > PIECE_BYTES
        self._is_admitted = True

    def _record(self, index: int, output: Any) -> None:
        if (rows := output.prompt_logits) is not None:
            metrics().rows["prompt"].inc(len(rows))
        for choice in output.outputs:
            if self.options.score_only:
                _drop_tokens(choice)
            for part in self.options.generated_parts:
                metrics().rows[part].inc(len(choice.token_ids))
        if not self.options.is_streamed:
            super()._record(index, output)

    def _free_outputs(self) -> None:
        """Frees the rows at once, even if a reference cycle keeps the outputs themselves alive."""
        for output in filter(None, self.outputs):
            vars(output).clear()


def _drop_tokens(choice: Any) -> None:
    """Removes the one token that vLLM had to generate for a request with `max_tokens=0`."""
    choice.text, choice.token_ids = "", []
    if choice.logprobs is not None:
        choice.logprobs = choice.logprobs[:0]
    if choice.finish_reason == "stop":
        choice.finish_reason, choice.stop_reason = "length", None
    for name, rows in generated_fields(choice).items():
        setattr(choice, name, rows[:0])
