"""Finds the parts of a chat that its template would leave out without saying so."""

import functools
import re

import msgspec

from vllm_logits.tokens.inputs import Message, Options, TokenError, Warnings
from vllm_logits.tokens.markers import MARKERS, Marking, Part, opens_reasoning
from vllm_logits.tokens.messages import Chat, is_filled
from vllm_logits.tokens.rendering import Template

_Request = tuple[list[Message], Options, bool]
_MOST_CACHED_BYTES = 64 << 10  # for one outline, so that a server's cache stays small
_NAMES = {
    "tool": "tools",
    "document": "documents",
    "call": "tool calls",
    "arguments": "tool calls",
    "reasoning": "reasoning",
}
# Fields of a message that hold a part of the conversation, and not just a note about it.
_CONTENT_KEYS = re.compile(
    r"tool_\w+|function\w*|reasoning\w*|thoughts?|analysis|context|documents?|value|text|refusal"
    r"|channel|recipient"
)


class DropCheck:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._render = functools.lru_cache(maxsize=256)(self._render_outline)

    def __call__(
        self, chat: Chat, options: Options, opens_turn: bool, warnings: Warnings
    ) -> set[int]:
        """Refuses the chat if the template drops a part that matters, unless that is allowed.

        Returns the indexes of the messages of which nothing is left.
        """
        marking = Marking()
        outline = marking.in_place_of_texts(chat.messages), marking.in_place_of_options(options)
        text = self._rendered((*outline, opens_turn))
        shown = set(map(int, MARKERS.findall(text)))
        lost = [part for number, part in enumerate(marking.parts) if number not in shown]
        # A tool's result is a part of the turn that has called the tool.
        last_turn = max((i for i, x in enumerate(chat.messages) if x["role"] != "tool"), default=0)
        names = []
        for part in lost:
            if part.kind == "reasoning" and part.message < last_turn:
                warnings["The chat template leaves out the reasoning of earlier turns"] = ""
            else:
                names.append(_name(part, chat.messages))
        for name in self._unknown_variables((*outline, opens_turn), text):
            # Without this switch, a template's turns are simply as the chat has them.
            if name == "enable_thinking" and not (opens_turn and opens_reasoning(text)):
                warnings["The chat template has no switch enable_thinking"] = ""
            else:
                names.append(f"the variable {name!r}")
        for key in sorted(chat.unused_keys):
            if _CONTENT_KEYS.fullmatch(key):
                names.append(f"the field {key!r} of messages")
            else:
                warnings.setdefault("Messages have fields that no template is given", repr(key))
        if names and not options.allow_dropped:
            raise TokenError(
                f"The chat template leaves out {' and '.join(dict.fromkeys(names))}. Use a "
                "template that keeps all of the chat, with --chat-template FILE, or accept the "
                "loss with --allow-dropped (allow_dropped=True)."
            )
        warnings.update({f"The chat template leaves out {name}": "" for name in names})
        kept = {part.message for number, part in enumerate(marking.parts) if number in shown}
        return {part.message for part in lost} - kept

    def _unknown_variables(self, request: _Request, text: bytes) -> list[str]:
        """Returns the variables that the template does not name, and that make no difference."""
        messages, options, opens_turn = request
        if not options.template_kwargs:
            return []
        known, unknown = self._template.renderer.variables(options), []
        for name, value in options.template_kwargs.items():
            if is_filled(value) and known is not None and name not in known:
                others = {key: x for key, x in options.template_kwargs.items() if key != name}
                without = options.replace(template_kwargs=others)
                if self._rendered((messages, without, opens_turn)) == text:
                    unknown.append(name)
        return unknown

    def _rendered(self, request: _Request) -> bytes:
        key = msgspec.json.encode(request)
        return self._render(key) if len(key) <= _MOST_CACHED_BYTES else self._render_outline(key)

    def _render_outline(self, request: bytes) -> bytes:
        return self._template.text(*msgspec.json.decode(request, type=_Request))


def _name(part: Part, messages: list[Message]) -> str:
    if part.kind != "text":
        return _NAMES[part.kind]
    message = messages[part.message]
    return "text beside a tool call" if "tool_calls" in message else f"{message['role']} messages"
