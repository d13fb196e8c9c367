"""Finds a record's id and its content: texts, token ids or a conversation."""

import json
import re
import reprlib
from typing import Any

from vllm_logits.checks import is_integer
from vllm_logits.dump.readers import items
from vllm_logits.dump.readers.items import BadRecord, Reading, checked_text, ignore_hint
from vllm_logits.dump.records import chat_fields, columns, masks
from vllm_logits.dump.records.columns import ALPACA, CHATS, Columns
from vllm_logits.dump.task import Task
from vllm_logits.tokens import Input, Options, Tokens
from vllm_logits.tokens.messages import is_filled, role_of

_ID_FIELDS = ("id", "_id")
_MESSAGES_AS_TEXT = re.compile(r"""\s*(\[\s*)?\{\s*\\?["']""")
_MESSAGE_KEYS = re.compile(r"""["'](role|content|tool_calls|from|value)["']\s*:""")
_SPEAKER = re.compile(r"""["']from["']\s*:\s*["'](\w+)""")
_MAX_ID_CHARS = 1000


def reading(task: Task) -> Reading:
    """Returns the readers' options for a task, with the fields that `read` may look at."""
    others = [task.id_column, *_ID_FIELDS, *columns.OTHERS, *masks.FIELDS, *chat_fields.FIELDS]
    return Reading(
        columns.candidates(task.column, bool(task.generate)),
        [name for name in others if name and name not in task.ignore],
        task.encoding,
        drops_nulls=task.allow_dropped,
        kind=task.format,
        splits=task.split,
        excluded=task.exclude,
        kept=list(map(items.normal_name, task.keep)),
    )


def read(value: Any, task: Task, options: Options) -> tuple[str | int | None, Input | Tokens]:
    """Returns a record's id, or None, and its content: an `Input` to tokenize, or its tokens."""
    if isinstance(value, str):
        return _record_id({}, task), Input(checked_text(value), None, options)
    fields = columns.with_joined(_fields(value, task.ignore), task.column)
    chosen = columns.choose(fields, task.column, bool(task.generate))
    return _record_id(fields, task), _content(chosen, fields, task, options)


def _content(
    chosen: Columns, fields: dict[str, Any], task: Task, options: Options
) -> Input | Tokens:
    is_alpaca = chosen[:2] == ALPACA[:2]
    prompt, completion = (_alpaca(chosen, fields), None) if is_alpaca else _cells(chosen, fields)
    given = Input(prompt, completion, options)
    columns.check_nothing_is_lost(chosen, fields, isinstance(prompt, str) and not given.is_chat())
    filled = (name for name in chat_fields.FIELDS if is_filled(fields.get(name)))
    beside = {name: fields[name] for name in filled if name not in chosen}
    if completion is not None and not (isinstance(completion, str | list) and completion):
        raise BadRecord(f"its {chosen[-1]} must be a text, messages or token ids, and not empty")
    is_tokenized = not (given.is_chat() or isinstance(prompt, str))
    for name in () if is_tokenized or "input_ids" in fields else masks.TARGET_MASKS:
        if is_filled(fields.get(name)):
            raise BadRecord(f"it has {name}, which goes only with token ids. {ignore_hint(name)}")
    if given.is_chat():
        given = chat_fields.with_fields(given, beside, task.ignore)
        _check_can_be_sent(given)
        return given
    if is_tokenized:
        return masks.read(prompt, completion, fields)
    if beside:
        raise BadRecord(
            f"it has {', '.join(beside)}, which only messages can carry. Write its {chosen[0]} as "
            f"messages, or join texts, as in --column {next(iter(beside))}+{','.join(chosen)}. "
            + ignore_hint(",".join(beside))
        )
    checked_text("".join(text for text in (prompt, completion) if isinstance(text, str)))
    return given


def _alpaca(chosen: Columns, fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns an Alpaca record as messages. Dolly's `context` is treated like `input`."""
    texts = [fields.get(name) for name in ("instruction", "input", "context", *chosen[2:])]
    texts = [text if text == text else None for text in texts]  # pandas writes NaN for no text.
    if not all(isinstance(text, str | None) for text in texts):
        raise BadRecord(f"its {', '.join(chosen)} and context must be texts")
    details = [text for text in texts[1:3] if text and text.strip()]
    answer = [{"role": "assistant", "content": text} for text in texts[3:]]
    return [{"role": "user", "content": "\n\n".join([texts[0] or "", *details])}, *answer]


def _cells(chosen: Columns, fields: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the prompt and the completion. A table holds messages and ids as JSON text."""
    cells: list[Any] = []
    for name in chosen:
        cell = fields[name]
        # A single JSON object is a message only after a chat. After a text it may be the answer.
        is_list = isinstance(cell, str) and cell.lstrip().startswith("[")
        may_be_messages = name != "text" and (is_list or (cells and isinstance(cells[0], list)))
        if name in (*CHATS, "input_ids") or (may_be_messages and _looks_like_messages(cell)):
            cell = items.parse_field(name, cell, can_be_ignored=False)
        if isinstance(cell, dict) and cell.keys() & {"role", "from"}:
            cell = [cell]
        # If messages differ in their types, `datasets` saves each one as JSON text.
        if isinstance(cell, list) and cell and (name in CHATS or _looks_like_messages(cell[0])):
            cell = [items.parse_field("message", each, can_be_ignored=False) for each in cell]
        cells.append(cell)
    return cells[0], cells[1] if len(cells) > 1 else None


def _looks_like_messages(value: Any) -> bool:
    """Returns whether a text holds messages, as JSON or as Python's repr of them."""
    if not (isinstance(value, str) and _MESSAGES_AS_TEXT.match(value)):
        return False
    keys = set(_MESSAGE_KEYS.findall(value))
    has_speaker = any(role_of({"from": name}) for name in _SPEAKER.findall(value))
    has_role = "role" in keys and ("content" in keys or "tool_calls" in keys)
    return has_role or (has_speaker and "value" in keys)


def _check_can_be_sent(chat: Input) -> None:
    try:
        checked_text(json.dumps(chat.to_json(), ensure_ascii=False))
    except TypeError as error:
        raise BadRecord(f"it holds what a chat request cannot ({error})") from None


def _fields(value: Any, ignored: list[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRecord(
            f"{reprlib.repr(value)} is not an object or a text. For a file that is one JSON "
            "array, give --format json"
        )
    fields = {items.normal_name(name): field for name, field in value.items()}
    # If two names differ only in case, the lower-case one wins.
    return {name: value.get(name, field) for name, field in fields.items() if name not in ignored}


def _record_id(fields: dict[str, Any], task: Task) -> Any:
    names = [task.id_column] if task.id_column else _ID_FIELDS
    if (name := next((name for name in names if is_filled(fields.get(name))), None)) is None:
        if task.id_column:
            raise BadRecord(f"it has no {task.id_column}, which --id-column names. Fill that in")
        return None
    given = fields[name]
    # pandas turns integers into floats if any is missing. Past 2**53, their digits are lost.
    if isinstance(given, float) and given.is_integer() and abs(given) < 2**53:
        return int(given)
    if not (is_integer(given) or isinstance(given, str)) or len(str(given)) > _MAX_ID_CHARS:
        raise BadRecord(
            f"its {name}, {reprlib.repr(given)}, must be an integer, or a text of at most "
            f"{_MAX_ID_CHARS:,} characters. Choose another with --id-column. {ignore_hint(name)}"
        )
    return checked_text(given) if isinstance(given, str) else given
