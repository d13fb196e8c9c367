"""Finds where the content of the assistant's last message begins and ends in a rendered chat.

The chat is rendered once more, with a marker in place of the reply. All that stands before and
after that marker is the template's, and is the same for every choice of one question.
"""

import functools

import msgspec

from vllm_logits.tokens.inputs import Message, Options, TokenError
from vllm_logits.tokens.markers import MARKER, REASONING_TAG, missing_closer, texts_of, with_texts
from vllm_logits.tokens.rendering import Rendering, Template
from vllm_logits.tokens.texts import SPACES

_REPLY = MARKER.format(0)
_NO_PLACE = (
    "The chat template has no fixed place for this text in the assistant's turn. Give the "
    "completion as messages, or render the chat yourself and give texts."
)


def with_reply(prompt: list[Message], text: str) -> list[Message]:
    """Adds the text to the assistant's last message, or else as a new one.

    Reasoning that is left open gets its closing tag, or a template would take it for the answer.
    """
    *earlier, last = prompt
    if last["role"] != "assistant":
        earlier, last = prompt, {"role": "assistant", "content": ""}
    if "tool_calls" in last:
        raise TokenError("A turn with tool calls cannot be continued. Add the tools' results.")
    *texts, prefill = texts_of(last)
    content = prefill + text + missing_closer(prefill + text)
    return [*earlier, with_texts(last, [*texts, content])]


class ReplyFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._frames = functools.lru_cache(maxsize=16)(self._render_frame)

    def context(self, prompt: list[Message], options: Options) -> bytes:
        """Returns all that the template writes before a reply to this prompt."""
        return self._frame(prompt, "", options)[0]

    def first_token(self, prompt: list[Message], options: Options, finished: Rendering) -> int:
        """Returns where the reply begins in the finished chat, with any spaces before it."""
        context = self.context(prompt, options).rstrip(SPACES.encode())
        if not finished.text.startswith(context):
            raise TokenError(_NO_PLACE)
        return finished.token_at(len(context))

    def open_ended(
        self, prompt: list[Message], reply: str, options: Options, finished: Rendering
    ) -> list[int]:
        """Returns the finished chat's ids, up to the end of the reply."""
        # Only a reply that opens or closes reasoning changes what follows it.
        _, after = self._frame(prompt, reply if REASONING_TAG.search(reply) else "", options)
        if not finished.text.endswith(after):
            raise TokenError(_NO_PLACE)
        return self._template.ids_before(finished, len(finished.text) - len(after))

    def _frame(self, prompt: list[Message], reply: str, options: Options) -> tuple[bytes, bytes]:
        """Returns what is rendered before the end of this reply, and what is rendered after it."""
        return self._frames(msgspec.json.encode((with_reply(prompt, reply + _REPLY), options)))

    def _render_frame(self, request: bytes) -> tuple[bytes, bytes]:
        messages, options = msgspec.json.decode(request, type=tuple[list[Message], Options])
        before, found, after = self._template.text(messages, options).rpartition(_REPLY.encode())
        if not found:
            raise TokenError(_NO_PLACE)
        return before, after
