"""Finds a record's id and its content: texts, token ids or a conversation."""

import re
import reprlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_logits.checks import is_integer
from vllm_logits.dump import chat_layouts
from vllm_logits.dump.chat_layouts import Chat
from vllm_logits.dump.formats import Reading
from vllm_logits.dump.items import BadRecord, Warnings, checked_text, normal_name
from vllm_logits.logits import NO_TARGET

ALPACA = ("instruction", "input", "output")
_Kind = tuple[str, ...]
# A record's content is in the first of these groups of which it has a kind.
_USUAL: list[_Kind] = [("text",), ("messages",), ("input_ids",), ("prompt", "completion")]
_ALSO: list[_Kind] = [("conversations",), ("conversation",), ALPACA]
_UNANSWERED: list[_Kind] = [("prompt",), ALPACA[:2]]

_CHATS = ("messages", "conversations", "conversation")
_LISTS = (*_CHATS, "input_ids")
_TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_BESIDE_IDS = ("attention_mask", "labels", *_TARGET_MASKS, "position_ids", "seq_lengths")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']\s*:""")
_MESSAGE_KEYS = re.compile(r"""["'](role|content|from|value)["']\s*:""")
_MAX_ID_CHARS = 1000


class Texts(NamedTuple):
    prompt: str
    completion: str | None = None


class Tokens(NamedTuple):
    """`is_target` marks the tokens that rows should predict. Without it, every position has one."""

    ids: NDArray[np.int64]
    is_target: NDArray[np.bool_] | None = None


Content = Texts | Tokens | Chat


def reading(chosen: list[str], generates: bool, encoding: str | None) -> Reading:
    """Which fields to read from a file. `chosen` is what --column named."""
    names = [name for group in _groups([], generates) for kind in group for name in kind]
    columns = chosen or [name for name in dict.fromkeys(names) if name not in ALPACA[1:]]
    return Reading(columns, ["id", *ALPACA[1:], *_BESIDE_IDS, *chat_layouts.FIELDS], encoding)


def read(
    value: Any, chosen: list[str], ignored: list[str], generates: bool, warnings: Warnings
) -> tuple[str | int | None, Content]:
    if isinstance(value, str):
        return None, Texts(value)
    fields = {name: field for name, field in _fields(value).items() if name not in ignored}
    record_id, kind = _record_id(fields.get("id")), _kind(fields, chosen, generates, warnings)
    context = {name: fields[name] for name in chat_layouts.FIELDS if _is_filled(fields.get(name))}
    if kind == ALPACA or (kind == ALPACA[:2] and not chosen):
        question, answer = chat_layouts.of_alpaca(*map(fields.get, ALPACA))
        return record_id, chat_layouts.read([*question, *answer], None, context, warnings)
    if kind[0] == "instruction" and "input" not in kind and _is_filled(fields.get("input")):
        raise BadRecord(f"--column would drop its input. Give --column {','.join(ALPACA)}")

    first, *second = _cells(kind, fields)
    if _is_chat(first):
        if second and isinstance(second[0], str) and second[0]:
            second = [[{"role": "assistant", "content": second[0]}]]
        if second and not _is_chat(second[0]):
            raise BadRecord("after messages, its completion must be messages or a text, not empty")
        return record_id, chat_layouts.read(first, second[0] if second else None, context, warnings)
    if context and kind[0] == "prompt" and not chosen:
        raise BadRecord(
            f"it has {', '.join(context)}, which only messages can carry. Write its prompt as "
            f"messages, or give --column {','.join(kind)} to do without"
        )
    if context:
        warnings["Fields that only messages can carry were not used"] = ", ".join(context)
    if second and (type(first) is not type(second[0]) or not second[0]):
        raise BadRecord("its prompt and completion must be two texts, or two lists, not empty")
    if isinstance(first, str):
        return record_id, Texts(first, *second)
    if second:
        ids = _token_ids(first + second[0]) if isinstance(first, list) else _token_ids(first)
        return record_id, _masked(ids, fields, warnings, np.arange(len(ids)) >= len(first))
    return record_id, _masked(_token_ids(first), fields, warnings)


def _groups(chosen: list[str], generates: bool) -> list[list[_Kind]]:
    if chosen:
        return [[tuple(chosen)]]
    return [_USUAL, _ALSO, _UNANSWERED] if generates else [_USUAL, _ALSO]


def _kind(fields: dict[str, Any], chosen: list[str], generates: bool, warnings: Warnings) -> _Kind:
    def is_there(kind: _Kind) -> bool:
        needed = [name for name in kind if name != "input" or kind[0] != "instruction"]
        return all(fields.get(name) is not None for name in needed)

    def flags(kinds: list[_Kind]) -> str:
        return " or ".join(f"--column {','.join(kind)}" for kind in kinds)

    groups = _groups(chosen, generates)
    present = next(filter(None, ([k for k in group if is_there(k)] for group in groups)), [])
    if len(present) > 1:
        raise BadRecord(f"it has more than one content. Choose with {flags(present)}")
    if not present:
        wanted = " or ".join(" with ".join(kind) for group in groups for kind in group)
        filled = [name for name, value in fields.items() if value is not None]
        raise BadRecord(
            f"it needs {wanted}, and has {reprlib.repr(filled)}. Fill that in, or choose a field "
            "with --column"
        )
    if not chosen and present[0] in _USUAL and (chat := [k for k in _ALSO if is_there(k)]):
        warnings[f"Read {','.join(present[0])}, and not the chat beside it"] = flags(chat)
    return present[0]


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRecord(
            f"{reprlib.repr(value)} is not an object or a text. For a file that is one JSON "
            "array, give --format json"
        )
    fields = {normal_name(name): field for name, field in value.items()}
    # Where two names differ only in case, the exact one counts.
    return fields | {name: field for name, field in value.items() if name in fields}


def _cells(kind: _Kind, fields: dict[str, Any]) -> list[Any]:
    """Texts are read as JSON in fields that hold lists, or where the first looks like messages."""

    def is_messages(value: Any) -> bool:
        if not (isinstance(value, str) and _MESSAGES_AS_TEXT.match(value)):
            return False
        keys = set(_MESSAGE_KEYS.findall(value))
        return keys >= {"role", "content"} or keys >= {"from", "value"}

    is_chat = kind[0] != "text" and (is_messages(fields[kind[0]]) or _is_chat(fields[kind[0]]))
    cells = [
        chat_layouts.parsed(name, fields[name])
        if name in _LISTS or (is_chat and is_messages(fields[name]))
        else fields[name]
        for name in kind
    ]
    # `datasets` saves messages of mixed types as a JSON text each.
    if kind[0] in _CHATS and isinstance(cells[0], list):
        cells[0] = [chat_layouts.parsed("message", each) for each in cells[0]]
    return cells


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_filled(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return value not in (None, "", [], {}, "[]") and value == value


def _token_ids(given: Any) -> NDArray[np.int64]:
    if not isinstance(given, list) or not given:
        raise BadRecord(f"{reprlib.repr(given)} is not a text, messages or token ids")
    for token_id in given:
        if type(token_id) is not int or not 0 <= token_id < 2**31:
            raise BadRecord(f"{reprlib.repr(token_id)} is not a token id")
    return np.array(given, np.int64)


def _masked(
    ids: NDArray[np.int64], fields: dict[str, Any], warnings: Warnings, *given: NDArray[np.bool_]
) -> Tokens:
    """Drops the padding, and marks the tokens to learn: those that every mask has, `given` too."""

    def beside(name: str) -> NDArray[Any] | None:
        if not _is_filled(values := fields.get(name)):
            return None
        if name == "labels" and not str(values).startswith("["):
            warnings["labels that are not a list of token ids were not used"] = ""
            return None
        values = chat_layouts.parsed(name, values)
        is_numbers = isinstance(values, list) and all(isinstance(x, int | float) for x in values)
        if not is_numbers or len(values) != len(ids):
            raise BadRecord(f"its {name} must have a number for each of its {len(ids):,} tokens")
        return np.array(values)

    def mask(name: str) -> NDArray[np.bool_] | None:
        if (values := beside(name)) is not None and not np.isin(values, (0, 1)).all():
            raise BadRecord(f"its {name} must hold only 0 and 1. Give each sequence its own record")
        return None if values is None else values == 1

    kept = mask("attention_mask")
    kept = np.ones(len(ids), bool) if kept is None else kept
    positions, lengths = (
        beside("position_ids"),
        chat_layouts.parsed("seq_lengths", fields.get("seq_lengths")),
    )
    if (positions is not None and (np.diff(positions[kept]) != 1).any()) or (
        isinstance(lengths, list) and len(lengths) > 1
    ):
        raise BadRecord("it packs several sequences. Give each its own record")
    masks = [*given, *(own for name in _TARGET_MASKS if (own := mask(name)) is not None)]
    if (labels := beside("labels")) is not None:
        masks.append(labels != NO_TARGET)
        if (labels != ids)[masks[-1] & kept].any():
            raise BadRecord(
                f"each of its labels must be the token in its place, or {NO_TARGET}. "
                + chat_layouts.without("labels")
            )
    return Tokens(ids[kept], np.logical_and.reduce(masks)[kept] if masks else None)


def _record_id(given: Any) -> Any:
    if given is None:
        return None
    if not (is_integer(given) or isinstance(given, str)) or len(str(given)) > _MAX_ID_CHARS:
        raise BadRecord(
            f"its id, {reprlib.repr(given)}, must be an integer, or a text of at most "
            f"{_MAX_ID_CHARS:,} characters"
        )
    return checked_text(given) if isinstance(given, str) and given.strip() else given
