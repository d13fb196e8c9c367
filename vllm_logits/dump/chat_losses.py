"""Finds the parts of a conversation that a chat template has silently dropped.

A tool's name or result may also stand elsewhere in the text. So the conversation is rendered again,
as a probe, in which each such part is a word of its own.
"""

import re
from collections.abc import Iterator
from typing import Any

from vllm_logits.dump.chat_layouts import Chat, Message

_THINKING = re.compile(r"\s*(?:<think>)?(.*?)</think>", re.DOTALL)
_USUAL_ROLES = ("system", "user", "assistant")
_TOOL, _CALL, _TEXT = "zqxjtool", "zqxjcall", "zqxjtext{}z"


def can_lose_parts(chat: Chat) -> bool:
    unusual = any("tool_calls" in m or m["role"] not in _USUAL_ROLES for m in chat.messages)
    return unusual or "tools" in chat.options or any(_thoughts(chat))


def probe(chat: Chat) -> tuple[list[Message], dict[str, Any]]:
    """The probe's messages, and the other fields of its request."""

    def named(name: str, tools: list[Message]) -> list[Message]:
        return [
            tool | {"function": tool["function"] | {"name": f"{name}{index}"}}
            for index, tool in enumerate(tools)
        ]

    messages = [dict(message) for message in chat.messages]
    for index, message in enumerate(messages):
        if _has_text(message):
            message["content"] = _TEXT.format(index)
        if "tool_calls" in message:
            message["tool_calls"] = named(f"{_CALL}{index}z", message["tool_calls"])
    tools = {"tools": named(_TOOL, chat.options["tools"])} if "tools" in chat.options else {}
    return messages, chat.options | tools


def left_out(chat: Chat, text: str, probed: str) -> Iterator[str]:
    """A warning for each kind of part that the rendered conversation or its probe lacks."""
    if "tools" in chat.options and _TOOL not in probed:
        yield "The chat template leaves out tools"
    for index, message in enumerate(chat.messages):
        calls = range(len(message.get("tool_calls", ())))
        if any(f"{_CALL}{index}z{call}" not in probed for call in calls):
            yield "The chat template leaves out tool calls"
        if _has_text(message) and _TEXT.format(index) not in probed:
            kind = "text beside a tool call" if calls else "messages of some roles"
            yield f"The chat template leaves out {kind}"
    if any(thought[-80:] not in text for thought in _thoughts(chat)):
        yield "The chat template leaves out reasoning"


def _has_text(message: Message) -> bool:
    content = message.get("content")
    return bool(content.strip() if isinstance(content, str) else content)


def _thoughts(chat: Chat) -> Iterator[str]:
    for message in chat.messages[chat.first_reply or 0 :]:
        if message["role"] == "assistant":
            content = message.get("content") or ""
            for part in [content] if isinstance(content, str) else content:
                text = part if isinstance(part, str) else part.get("text") or ""
                if "</think>" in text and (thinking := _THINKING.match(text)):
                    yield thinking[1].strip()
            yield str(message.get("reasoning", "")).strip()
