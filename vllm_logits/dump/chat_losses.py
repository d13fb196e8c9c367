"""Finds the parts of a conversation that a chat template has silently dropped."""

import re
from collections.abc import Iterator

from vllm_logits.dump.chat_layouts import Chat

_THINKING = re.compile(r"\s*(?:<think>)?(.*?)</think>", re.DOTALL)


def left_out(chat: Chat, text: str) -> Iterator[str]:
    """A warning for each kind of part that `text`, the rendered conversation, lacks."""
    tools = [tool["function"]["name"] for tool in chat.options.get("tools", ())]
    calls = [call["function"]["name"] for m in chat.messages for call in m.get("tool_calls", ())]
    if any(name not in text for name in tools):
        yield "The chat template leaves out tools"
    if any(text.count(name) < calls.count(name) for name in calls):
        yield "The chat template leaves out tool calls"
    if any(thought[-80:] not in text for thought in _thoughts(chat)):
        yield "The chat template leaves out reasoning"


def can_lose_parts(chat: Chat) -> bool:
    has_calls = any("tool_calls" in message for message in chat.messages)
    return has_calls or "tools" in chat.options or any(_thoughts(chat))


def _thoughts(chat: Chat) -> Iterator[str]:
    for message in chat.messages[chat.first_reply or 0 :]:
        if message["role"] == "assistant":
            content = message.get("content") or ""
            for part in [content] if isinstance(content, str) else content:
                text = part if isinstance(part, str) else part.get("text") or ""
                if "</think>" in text and (thinking := _THINKING.match(text)):
                    yield thinking[1].strip()
            yield str(message.get("reasoning", "")).strip()
