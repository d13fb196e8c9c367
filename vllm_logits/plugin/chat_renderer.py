"""Renders conversations with the code of vLLM's chat route, but with no server and no engine."""

import asyncio
import copy
import json
from collections.abc import Callable
from typing import Any, TypeVarTuple

_Ts = TypeVarTuple("_Ts")


class _ThreadlessLoop(asyncio.SelectorEventLoop):
    """The route hands work to threads, to keep a server responsive. Here that only costs time."""

    def run_in_executor(self, executor: Any, func: Callable[[*_Ts], Any], *args: *_Ts) -> Any:
        done = self.create_future()
        done.set_result(func(*args))
        return done


class ChatRenderer:
    """For one thread at a time.

    Attributes:
        tokenizer: The one that vLLM chooses for the model, which need not be transformers'.
    """

    def __init__(self, model_config: Any) -> None:
        from vllm.config import VllmConfig
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.renderers import TokenizeParams, renderer_from_config
        from vllm.renderers.online_renderer import OnlineRenderer

        class AnyLength(ChatCompletionRequest):
            def build_tok_params(self, model_config: Any) -> Any:
                return TokenizeParams(None, add_special_tokens=self.add_special_tokens)

        model_config = copy.copy(model_config)
        model_config.quantization = None  # which would be checked against this machine's GPU
        renderer = renderer_from_config(VllmConfig(model_config=model_config))
        self.tokenizer = renderer.get_tokenizer()
        self._route = OnlineRenderer(
            model_config,
            renderer,
            request_logger=None,
            chat_template=None,
            chat_template_content_format="auto",
            enable_auto_tools=True,
        )
        self._request_type, self._loop = AnyLength, _ThreadlessLoop()

    def render(self, body: bytes) -> list[int]:
        """The tokens of a chat request, of any length. Whatever refuses it raises a ValueError."""
        try:
            request = self._request_type.model_validate(json.loads(body))
            rendered = self._loop.run_until_complete(self._route.render_chat(request))
        except Exception as error:  # a template can raise anything
            raise ValueError(str(error)[:500]) from error
        if hasattr(rendered, "error"):
            raise ValueError(rendered.error.message)
        return list(rendered[1][0]["prompt_token_ids"])
