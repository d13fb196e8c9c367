"""Chooses the fields that hold a record's content, and refuses a record that would lose others."""

import reprlib
from typing import Any

from vllm_logits.dump.items import BadRecord, parsed_cell, without
from vllm_logits.tokens.inputs import is_messages
from vllm_logits.tokens.media import USE_CHAT
from vllm_logits.tokens.messages import MEDIA_KEYS, is_filled, role_of

# The names of a prompt's field and perhaps a completion's, or of Alpaca's three.
Columns = tuple[str, ...]

ALPACA = ("instruction", "input", "output")
CHATS = ("messages", "conversations", "conversation")
_USUAL = [("text",), *((name,) for name in CHATS), ("input_ids",), ("prompt", "completion"), ALPACA]
_UNANSWERED = [("prompt",), ALPACA[:2]]
_ANSWERS = ("completion", "response", "answer", "output")
# Fields that are read only to be used beside a content, or to be refused.
OTHERS = (
    "input",
    *_ANSWERS,
    "chosen",
    "rejected",
    "title",
    "context",
    "chat_template",
    *MEDIA_KEYS,
)


def candidates(chosen: list[str], generates: bool) -> list[str]:
    """Returns the names of the fields that can hold a content."""
    if chosen:
        return list(
            dict.fromkeys([*chosen, *(part for name in chosen for part in name.split("+"))])
        )
    names = [name for columns in _USUAL + _UNANSWERED * generates for name in columns]
    return [name for name in dict.fromkeys(names) if name not in ALPACA[1:]]


def with_joined(fields: dict[str, Any], chosen: list[str]) -> dict[str, Any]:
    """Adds a field for each name such as title+text, whose texts a blank line joins."""
    joined = {}
    for name in (name for name in chosen if "+" in name and name not in fields):
        texts = [fields[part] for part in name.split("+") if is_filled(fields.get(part))]
        if not all(isinstance(text, str) for text in texts):
            raise BadRecord(f"--column {name} joins only texts")
        joined[name] = "\n\n".join(texts) or None
    return fields | joined


def choose(fields: dict[str, Any], chosen: list[str], generates: bool) -> Columns:
    def is_there(columns: Columns) -> bool:
        needed = [name for name in columns if name != "input" or columns[0] != "instruction"]
        return all(fields.get(name) is not None for name in needed)

    groups = [[tuple(chosen)]] if chosen else [_USUAL, _UNANSWERED * generates]
    present = next(filter(None, (list(filter(is_there, group)) for group in groups)), [])
    if not (chosen or (generates and present)):
        _check_is_no_pair(fields)
    if len(present) > 1:
        raise BadRecord(f"it has more than one content. Choose with {_flags(*present)}")
    if not present:
        wanted = " or ".join(" with ".join(columns) for group in groups for columns in group)
        filled = [name for name, value in fields.items() if value is not None]
        raise BadRecord(
            f"it needs {wanted}, and has {reprlib.repr(filled)}. Fill that in, or choose a field "
            "with --column"
        )
    [columns] = present
    return columns if chosen or generates or len(columns) > 1 else _with_answer(columns, fields)


def check_nothing_is_lost(columns: Columns, fields: dict[str, Any], is_text: bool) -> None:
    """Refuses a field that belongs to the content, and that would not be read."""
    used = {part for name in columns for part in name.split("+")} | set(columns)
    unused = [name for name in OTHERS if name not in used and is_filled(fields.get(name))]
    for name in unused:
        if name in MEDIA_KEYS:
            raise BadRecord(f"it has {name}, which dump cannot use. {USE_CHAT} {without(name)}")
        if name == "chat_template":
            raise BadRecord(
                f"it has {name}. Give one for all with --chat-template. {without(name)}"
            )
        if name == "input" and columns[0] == "instruction":
            raise BadRecord(
                f"--column would drop its input. Give {_flags(ALPACA[:2] + columns[1:])}"
            )
        if is_text and (name == "context" or (name == "title" and columns[0] == "text")):
            joined = _flags((f"{name}+{columns[0]}", *columns[1:]))
            raise BadRecord(f"it has a {name}. To read that too, give {joined}. {without(name)}")


def _with_answer(columns: Columns, fields: dict[str, Any]) -> Columns:
    """Looks for an answer beside a text or a chat."""
    [name] = columns
    answers = [each for each in _ANSWERS if is_filled(fields.get(each))]
    messages = parsed_cell(fields[name]) if name in CHATS else None
    is_open = is_messages(messages) and role_of(messages[-1]) != "assistant"
    if is_open and answers[:1] == ["completion"]:
        return name, "completion"
    # After the assistant's turn, a completion may continue it or may be a copy of it.
    if (is_open and answers) or (answers[:1] == ["completion"] and name != "input_ids"):
        flags = _flags((name, answers[0]), columns)
        raise BadRecord(f"it has {answers[0]} beside {name}. Choose with {flags}")
    return columns


def _check_is_no_pair(fields: dict[str, Any]) -> None:
    sides = [name for name in ("chosen", "rejected") if is_filled(fields.get(name))]
    answer = parsed_cell(fields[sides[0]]) if sides else None
    if not isinstance(answer, str | list | dict):  # A flag or a score may have such a name too.
        return
    prompts = [(name,) for name in (*CHATS, "prompt", "question", "text")] + [ALPACA[:2]]
    prompt = next((each for each in prompts if is_filled(fields.get(each[0]))), ())
    if is_messages(answer) and role_of(answer[0]) != "assistant":
        prompt = ()  # Each side is a whole chat.
    flags = _flags(*((*prompt, side) for side in sides))
    raise BadRecord(f"it is a preference pair. Dump each side into its own store, with {flags}")


def _flags(*choices: Columns) -> str:
    return " or ".join(f"--column {','.join(columns)}" for columns in choices)
