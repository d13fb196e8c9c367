"""Renders chats with the code of vLLM's chat route, so that they get the ids that a server gives.

The route is built to render prompts. For gpt-oss (Harmony) and Mistral, whose chats are rendered by
code and not by a template, this module adds what a finished last turn needs.
"""

import asyncio
import copy
import datetime
import functools
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVarTuple

from vllm_logits.plugin.compat import versions
from vllm_logits.tokens import Encoder, Options, TokenError, media
from vllm_logits.tokens.inputs import Message

_Ts = TypeVarTuple("_Ts")
_ASKS_FOR_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THREAD = ThreadPoolExecutor(1)


def encoder_of_model(model_config: Any, chat_template: str | None = None) -> Encoder:
    """Builds an encoder without an engine. It has vLLM's tokenizer, not always transformers'."""
    return encoder_of(_new_renderer(model_config), chat_template)


def tokenizer_of(model_config: Any) -> Any:
    """Returns the tokenizer of `encoder_of_model`, far sooner. vLLM caches it for an engine."""
    from vllm.tokenizers import cached_tokenizer_from_config

    if _is_converted_tekken(tokenizer := cached_tokenizer_from_config(model_config)):
        return encoder_of_model(model_config).texts.tokenizer
    return tokenizer


def encoder_of(
    renderer: Any, chat_template: str | None = None, trusts_requests: bool = True
) -> Encoder:
    """Builds an encoder on an engine's renderer. `trusts_requests` allows an input's template."""
    settings = {"chat_template": chat_template, "trust_request_chat_template": trusts_requests}
    return _encoder(renderer, lambda: versions.new_chat_route(renderer, **settings), chat_template)


def encoder_of_server(route: Any) -> Encoder:
    """Builds an encoder on a server's `OnlineRenderer`, with its template and its variables."""
    return _encoder(route.renderer, lambda: route, versions.template_settings(route).chat_template)


def _encoder(renderer: Any, new_route: Callable[[], Any], chat_template: str | None) -> Encoder:
    if not chat_template and _is_converted_tekken(renderer.tokenizer):
        renderer = _new_renderer(renderer.model_config, tokenizer_mode="mistral")
    placeholders = media.placeholder_ids(renderer.model_config.hf_config)
    # The route is built only when a chat needs it, since importing it is slow.
    return Encoder(
        renderer.get_tokenizer, lambda: ChatRenderer(renderer, new_route()), placeholders
    )


def _is_converted_tekken(tokenizer: Any) -> bool:
    """Returns whether vLLM has converted Mistral's tekken.json, which loses BOS and chats.

    vLLM does that when the model's weights are in transformers' format.
    """
    has_tekken = Path(getattr(tokenizer, "name_or_path", ""), "tekken.json").is_file()
    return has_tekken and not getattr(tokenizer, "chat_template", True)


def _new_renderer(model_config: Any, **changes: Any) -> Any:
    from vllm.config import VllmConfig
    from vllm.renderers import renderer_from_config

    model_config = copy.copy(model_config)
    # `VllmConfig` would check a quantization against this machine's GPU, which is not needed here.
    vars(model_config).update(changes, quantization=None)
    return renderer_from_config(VllmConfig(model_config=model_config))


class _ThreadlessLoop(asyncio.SelectorEventLoop):
    """Runs inline the work that the route gives to threads, which here would only cost time."""

    def run(self, work: Any) -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self.run_until_complete(work)
        # A notebook's thread runs a loop already, and a thread can run only one.
        return _THREAD.submit(self.run_until_complete, work).result()

    def run_in_executor(self, executor: Any, func: Callable[[*_Ts], Any], *args: *_Ts) -> Any:
        done = self.create_future()
        done.set_result(func(*args))
        return done

    def __del__(self, *_: Any) -> None:
        self.close()


class ChatRenderer:
    """Implements `tokens.inputs.Renderer` for one thread, on its own copy of a chat route."""

    def __init__(self, renderer: Any, route: Any) -> None:
        self._route, self._loop = versions.copy_chat_route(route, renderer), _ThreadlessLoop()
        # The route refuses tools unless it has a tool parser, but no answer is parsed here.
        self._route.parser, self._route.enable_auto_tools = None, True
        # `_run` overwrites these two settings for each chat, so their first values are kept.
        self._settings = versions.template_settings(self._route)
        self._default_template = self._settings.chat_template
        self._default_format: str = self._settings.chat_template_content_format
        self._renderer, self._tokenizer = renderer, renderer.tokenizer
        self._is_mistral = getattr(self._tokenizer, "IS_MISTRAL_TOKENIZER", False)
        self._is_gpt_oss = renderer.model_config.hf_config.model_type == "gpt_oss"
        self._template = functools.lru_cache(maxsize=8)(self._resolve_template)
        self._accepts = functools.lru_cache(maxsize=8)(self._try_format)

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        listed = self._renderer.model_config.try_get_generation_config().get("eos_token_id")
        ids = {self._tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
        return frozenset(ids - {None})

    def variables(self, options: Options) -> frozenset[str] | None:
        if source := self._template(options.chat_template, bool(options.tools)):
            return _names_in(source)
        # Harmony and Mistral read one variable. What other models' code reads is unknown.
        return frozenset(["reasoning_effort"]) if self._is_gpt_oss or self._is_mistral else None

    def render(self, messages: list[Message], options: Options) -> list[int]:
        is_harmony = self._route.use_harmony = self._is_gpt_oss and options.chat_template is None
        if is_harmony or self._is_mistral:
            # These ignore `template_kwargs`, so the effort moves to the request's own field.
            effort = options.reasoning_effort or options.template_kwargs.get("reasoning_effort")
            options = options.replace(template_kwargs={}, reasoning_effort=effort)
        if is_harmony:
            return self._render_harmony(messages, options)
        add_prompt = bool(options.add_generation_prompt)
        if not self._is_mistral or messages[-1]["role"] != "assistant" or add_prompt:
            return self._run(messages, options, add_generation_prompt=add_prompt)
        # Mistral's encoder accepts a final assistant message only as one to continue, without EOS.
        ids = self._run(messages, options, add_generation_prompt=False, continue_final_message=True)
        eos = self._tokenizer.eos_token_id
        return ids if ids[-1] == eos else [*ids, eos]

    def _render_harmony(self, messages: list[Message], options: Options) -> list[int]:
        """Renders a gpt-oss chat, and restores the reasoning and the end of a finished last turn.

        The route always appends the two tokens "<|start|>assistant", and drops past reasoning.
        """
        start, body, end = self._tokenizer.convert_tokens_to_ids(
            ["<|start|>", "<|message|>", "<|return|>"]
        )

        def split_last(own: list[Message]) -> tuple[list[int], list[int]]:
            """Returns the ids before the last Harmony message, and those of that message."""
            ids = self._run_harmony(own, options)[:-2]
            first = len(ids) - 1 - ids[::-1].index(start)
            return ids[:first], ids[first:]

        last = messages[-1]
        if options.add_generation_prompt or last["role"] != "assistant" or "tool_calls" in last:
            ids = self._run_harmony(messages, options)
            return ids if options.add_generation_prompt else ids[:-2]
        # The route would leave an empty answer out, so "-" is rendered and then cut off.
        earlier, answer = split_last([*messages[:-1], last | {"content": last["content"] or "-"}])
        answer = answer[:-1] if last["content"] else answer[: answer.index(body) + 1]
        # The route keeps the reasoning of a turn that has no answer.
        analysis = split_last([last | {"content": ""}])[1] if "reasoning" in last else []
        return [*earlier, *analysis, *answer, end]

    def _run_harmony(self, messages: list[Message], options: Options) -> list[int]:
        """Runs the route, and replaces today's date by `options.date` in the system message."""
        ids, today = self._run(messages, options), datetime.date.today().isoformat()
        if options.date in (None, today):
            return ids
        stop = ids.index(self._tokenizer.convert_tokens_to_ids("<|end|>"))
        text = self._tokenizer.decode(ids[:stop]).replace(today, options.date, 1)
        return [*self._tokenizer.encode(text, add_special_tokens=False), *ids[stop:]]

    def _run(self, messages: list[Message], options: Options, **switches: bool) -> list[int]:
        """Sends the chat through the route as a request, and returns the prompt's ids."""
        route, settings = self._route, self._settings
        # The route checks this too, but choosing the content format would run the template first.
        if options.chat_template is not None and not settings.trust_request_chat_template:
            raise TokenError(
                "This server takes no chat template with a request. Start it with that template, "
                "or give vllm serve --trust-request-chat-template."
            )
        fields = {
            "tools": options.tools,
            "documents": options.documents,
            "reasoning_effort": options.reasoning_effort,
            "response_format": options.response_format,
            "chat_template_kwargs": options.template_kwargs,
        }
        body = {"messages": messages} | {name: x for name, x in fields.items() if x} | switches
        try:
            source = self._template(options.chat_template, bool(options.tools))
            dated = _with_fixed_date(source, options.date)
            settings.chat_template = self._default_template if dated == source else dated
            settings.chat_template_content_format = self._content_format(messages, source)
            if options.chat_template is not None:
                body["chat_template"] = dated or options.chat_template
            # The route modifies its request in place, so it gets a deep copy.
            request = _request_type().model_validate(json.loads(json.dumps(body)))
            # Validation puts a call's name last, and Mistral's templates would keep that order.
            for call in (x for each in request.messages for x in each.get("tool_calls") or ()):
                call["function"] = {"name": call["function"]["name"]} | call["function"]
            rendered = self._loop.run(route.render_chat(request))
            if hasattr(rendered, "error"):
                raise ValueError(rendered.error.message)
        except Exception as error:  # A template can raise anything.
            raise TokenError(
                f"vLLM cannot render the chat ({str(error)[:500]}). Change the chat, or use "
                "another template, with --chat-template FILE."
            ) from error
        return list(rendered[1][0]["prompt_token_ids"])

    def _content_format(self, messages: list[Message], template: str) -> str:
        """Returns vLLM's content format for this chat, which is "string" wherever that works.

        "auto" turns strings into lists of parts for any template that loops over a content.
        Gemma 4's template then adds spaces, or prints a system message as a Python list.
        """
        has_parts = any(isinstance(message.get("content"), list) for message in messages)
        if self._default_format != "auto" or not template or not self._accepts(template, False):
            return self._default_format
        return "auto" if has_parts and self._accepts(template, True) else "string"

    def _try_format(self, template: str, as_parts: bool) -> bool:
        """Returns whether the template can render contents as lists of parts, or as strings."""
        roles = ["system"] * ("system" in template and as_parts) + ["user", "assistant"]
        contents = ([{"type": "text", "text": f"zqx{x}"}] if as_parts else f"zqx{x}" for x in roles)
        chat = [{"role": role, "content": x} for role, x in zip(roles, contents, strict=True)]
        try:
            text = self._tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
        except Exception:
            return False
        # A quote before a marker shows that the template has printed a Python list.
        return "zqxuser" in text and "zqxassistant" in text and "'zqx" not in text

    def _resolve_template(self, given: str | None, has_tools: bool) -> str:
        """Returns the Jinja source that vLLM would use, or "" if code renders the chats."""
        from vllm.renderers.hf import HfRenderer, resolve_chat_template

        if not isinstance(self._renderer, HfRenderer) or (self._is_gpt_oss and given is None):
            return ""
        chosen = given or self._default_template
        tools: list[Any] | None = [] if has_tools else None
        config = self._renderer.model_config
        return resolve_chat_template(self._tokenizer, chosen, tools, model_config=config) or ""


@functools.cache
def _request_type() -> Any:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.renderers import TokenizeParams

    class AnyLength(ChatCompletionRequest):
        """Has no length limit, since a chat that is too long can be scored in windows."""

        def build_tok_params(self, model_config: Any) -> Any:
            return TokenizeParams(None, add_special_tokens=False)

    return AnyLength


@functools.lru_cache(maxsize=8)
def _names_in(template: str) -> frozenset[str]:
    import jinja2

    return frozenset(text for _, kind, text in jinja2.Environment().lex(template) if kind == "name")


@functools.lru_cache(maxsize=8)
def _with_fixed_date(template: str, date: str | None) -> str:
    """Replaces each call of `strftime_now` in the template by the formatted date."""
    if date is None:
        return template
    day = datetime.date.fromisoformat(date)
    return _ASKS_FOR_DATE.sub(lambda call: call[1] + day.strftime(call[2]) + call[1], template)
