"""Chooses the fields that hold a record's content, and checks that none of it is left unread."""

import reprlib
from typing import Any

from vllm_logits.dump.readers.items import BadRecord, ignore_hint, parse_if_json
from vllm_logits.tokens.inputs import is_messages
from vllm_logits.tokens.media import USE_CHAT
from vllm_logits.tokens.messages import MEDIA_KEYS, is_filled, role_of

# These are the names of a content's fields: (prompt,), (prompt, completion), or `ALPACA`.
Columns = tuple[str, ...]

ALPACA = ("instruction", "input", "output")
CHATS = ("messages", "conversations", "conversation")
_USUAL = [("text",), *((name,) for name in CHATS), ("input_ids",), ("prompt", "completion"), ALPACA]
_PROMPT_ONLY = [("prompt",), ALPACA[:2]]  # With --generate, a prompt alone is enough.
_ANSWERS = ("completion", "response", "answer", "output")
_PARTS_OF_A_TEXT = (("title", "text"), ("input", "prompt"))
_QUESTIONS = ("question", "query", "problem", "input", "context")
_PROMPTS = (*CHATS, "prompt", "instruction", *_QUESTIONS, "text")
# These fields may belong to a record's content. They are read so that none is silently lost.
OTHERS = (*_QUESTIONS, *_ANSWERS, "chosen", "rejected", "title", "chat_template", *MEDIA_KEYS)


def candidates(chosen: list[str], generates: bool) -> list[str]:
    """Returns the fields that can hold a content. `chosen` is the value of --column."""
    if len(chosen) > 2 and tuple(chosen[:-1]) != ALPACA[:2]:
        raise ValueError(f"--column takes one name, PROMPT,COMPLETION, or {','.join(ALPACA)}.")
    if chosen:
        return list(dict.fromkeys([*chosen, *"+".join(chosen).split("+")]))
    names = [name for columns in _USUAL + _PROMPT_ONLY * generates for name in columns]
    return [name for name in dict.fromkeys(names) if name not in ALPACA[1:]]


def with_joined(fields: dict[str, Any], chosen: list[str]) -> dict[str, Any]:
    """Adds a field for each name such as title+text, with those texts joined by a blank line."""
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
    """Returns the fields of the record's content, or raises if it has none or several."""

    def is_there(columns: Columns) -> bool:
        needed = [name for name in columns if name != "input" or columns[0] != "instruction"]
        return all(fields.get(name) is not None for name in needed)

    groups = [[tuple(chosen)]] if chosen else [_USUAL, _PROMPT_ONLY * generates]
    present = next(filter(None, (list(filter(is_there, group)) for group in groups)), [])
    if not (chosen or (generates and present)):
        _refuse_preference_pair(fields)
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
    used = "+".join(columns).split("+")
    for name in (name for name in OTHERS if name not in used and is_filled(fields.get(name))):
        hint = ignore_hint(name)
        if name in MEDIA_KEYS:
            raise BadRecord(f"it has {name}, which dump cannot use. {USE_CHAT} {hint}")
        if name == "chat_template":
            raise BadRecord(f"it has {name}. Give one for all with --chat-template. {hint}")
        if name == "input" and columns[0] == "instruction":
            flag = _flags(ALPACA[:2] + columns[1:])
            raise BadRecord(f"--column would drop its input. Give {flag}")
        if is_text and (name == "context" or (name, columns[0]) in _PARTS_OF_A_TEXT):
            first = f"{columns[0]}+{name}" if name == "input" else f"{name}+{columns[0]}"
            flag = _flags((first, *columns[1:]))
            raise BadRecord(f"it has {name}. To read that too, give {flag}. {hint}")
        if name == "context" and columns[0] in CHATS:
            raise BadRecord(f"it has {name}. Put that into a message. {hint}")


def _with_answer(columns: Columns, fields: dict[str, Any]) -> Columns:
    """Adds `completion` to a chat that awaits an answer. Refuses other answers as unclear."""
    [name] = columns
    if not (answers := [each for each in _ANSWERS if is_filled(fields.get(each))]):
        return columns
    answer = parse_if_json(fields[answers[0]])
    if name in CHATS:
        messages = parse_if_json(fields[name])
        awaits_answer = is_messages(messages) and role_of(messages[-1]) != "assistant"
        if awaits_answer and answers[0] == "completion":
            return name, "completion"
        # After the assistant's turn, a completion may continue it or may be a copy of it.
        is_unclear = awaits_answer or answers[0] == "completion"
    else:  # Token ids often come with the texts that they were made from, which is harmless.
        is_unclear = isinstance(answer, list) or name == "text"
    if is_unclear:
        flags = _flags((name, answers[0]), columns)
        raise BadRecord(f"it has {answers[0]} beside {name}. Choose with {flags}")
    return columns


def _refuse_preference_pair(fields: dict[str, Any]) -> None:
    sides = [name for name in ("chosen", "rejected") if is_filled(fields.get(name))]
    answer = parse_if_json(fields[sides[0]]) if sides else None
    if not isinstance(answer, str | list | dict):  # A flag or a score may have such a name too.
        return
    name = next((name for name in _PROMPTS if is_filled(fields.get(name))), "PROMPT")
    prompt: Columns = ALPACA[:2] if name == "instruction" else (name,)
    if is_messages(answer) and role_of(answer[0]) != "assistant":
        prompt = ()  # Each side is a whole chat.
    advice = _flags(*((*prompt, side) for side in sides))
    if prompt == ("PROMPT",):
        alone = _flags((sides[0],))
        advice += f", where PROMPT is its prompt's field. If a side holds that too, {alone}"
    raise BadRecord(f"it is a preference pair. Dump each side into its own store, with {advice}")


def _flags(*choices: Columns) -> str:
    return " or ".join(f"--column {','.join(columns)}" for columns in choices)
