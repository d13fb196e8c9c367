"""Chooses the fields that hold a record's content, and refuses a record that would lose others."""

import reprlib
from typing import Any

from vllm_logits.dump.readers.items import BadRecord, parsed_cell, without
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
_PARTS_OF_A_TEXT = (("title", "text"), ("input", "prompt"))
_QUESTIONS = ("question", "query", "problem", "input", "context")
_PROMPTS = (*CHATS, "prompt", "instruction", *_QUESTIONS, "text")
# Fields that are read only to be used beside a content, or to be refused.
OTHERS = (*_QUESTIONS, *_ANSWERS, "chosen", "rejected", "title", "chat_template", *MEDIA_KEYS)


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
        if missing := [part for part in name.split("+") if part not in fields]:
            raise BadRecord(f"it has no field {missing[0]}, which --column {name} names")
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
        if is_text and (name == "context" or (name, columns[0]) in _PARTS_OF_A_TEXT):
            first = f"{columns[0]}+{name}" if name == "input" else f"{name}+{columns[0]}"
            joined = _flags((first, *columns[1:]))
            raise BadRecord(f"it has {name}. To read that too, give {joined}. {without(name)}")
        if name == "context" and columns[0] in CHATS:
            raise BadRecord(f"it has {name}. Put that into a message. {without(name)}")


def _with_answer(columns: Columns, fields: dict[str, Any]) -> Columns:
    """Looks for an answer beside a text or a chat."""
    [name] = columns
    if not (answers := [each for each in _ANSWERS if is_filled(fields.get(each))]):
        return columns
    answer = parsed_cell(fields[answers[0]])
    if name in CHATS:
        messages = parsed_cell(fields[name])
        is_open = is_messages(messages) and role_of(messages[-1]) != "assistant"
        if is_open and answers[0] == "completion":
            return name, "completion"
        # After the assistant's turn, a completion may continue it or may be a copy of it.
        is_unclear = is_open or answers[0] == "completion"
    else:  # Ids often come with the texts that they were made from.
        is_unclear = isinstance(answer, list) or name == "text"
    if is_unclear:
        flags = _flags((name, answers[0]), columns)
        raise BadRecord(f"it has {answers[0]} beside {name}. Choose with {flags}")
    return columns


def _check_is_no_pair(fields: dict[str, Any]) -> None:
    sides = [name for name in ("chosen", "rejected") if is_filled(fields.get(name))]
    answer = parsed_cell(fields[sides[0]]) if sides else None
    if not isinstance(answer, str | list | dict):  # A flag or a score may have such a name too.
        return
    name = next((name for name in _PROMPTS if is_filled(fields.get(name))), "PROMPT")
    prompt: Columns = ALPACA[:2] if name == "instruction" else (name,)
    if is_messages(answer) and role_of(answer[0]) != "assistant":
        prompt = ()  # Each side is a whole chat.
    advice = _flags(*((*prompt, side) for side in sides))
    if prompt == ("PROMPT",):
        advice += (
            f", where PROMPT is its prompt's field. If a side holds that too, {_flags((sides[0],))}"
        )
    raise BadRecord(f"it is a preference pair. Dump each side into its own store, with {advice}")


def _flags(*choices: Columns) -> str:
    return " or ".join(f"--column {','.join(columns)}" for columns in choices)
