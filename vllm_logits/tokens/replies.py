"""Finds where a reply, which is a text that completes a chat, begins and ends once it is rendered.

The prompt is rendered with a marker in place of the reply. The bytes before and after that marker
are the reply's *frame*. All choices of one question share a frame, so it is rendered only once.
"""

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
    """Appends the text to the last message if that is the assistant's, or else as a new message.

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


def frame(
    template: Template, prompt: list[Message], options: Options, reply: str = ""
) -> tuple[bytes, bytes]:
    """Returns what the template renders up to the end of the reply, and what it renders after."""
    text = template.cached_text(with_reply(prompt, reply + _REPLY), options)
    before, found, after = text.rpartition(_REPLY.encode())
    if not found:
        raise TokenError(_NO_PLACE)
    return before, after


def start_of(template: Template, prompt: list[Message], options: Options, chat: Rendering) -> int:
    """Returns the index of the reply's first token in `chat`. Spaces before it are the reply's."""
    before = frame(template, prompt, options)[0].rstrip(SPACES.encode())
    if not chat.text.startswith(before):
        raise TokenError(_NO_PLACE)
    return chat.token_at(len(before))


def ids_through(
    template: Template, prompt: list[Message], reply: str, options: Options, chat: Rendering
) -> list[int]:
    """Returns the ids of `chat` through the end of the reply, without the end of its turn."""
    # Only a reply that opens or closes reasoning changes what the template writes after it.
    _, after = frame(template, prompt, options, reply if REASONING_TAG.search(reply) else "")
    if not chat.text.endswith(after):
        raise TokenError(_NO_PLACE)
    return template.ids_before(chat, len(chat.text) - len(after))
