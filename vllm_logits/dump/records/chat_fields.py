"""Reads the fields that stand beside a record's messages, such as its tools and system prompt."""

import reprlib
from typing import Any

from vllm_logits.dump.readers.items import BadRecord, parsed_field, without
from vllm_logits.tokens import Input, Options, TokenError
from vllm_logits.tokens.inputs import Message, is_messages
from vllm_logits.tokens.messages import WEIGHT_KEYS, role_of, untrained_by

# These are also fields of a chat request, and can change its tokens.
_REQUEST_FIELDS = (
    "documents",
    "reasoning_effort",
    "response_format",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
)
_SYSTEM_FIELDS, _TOOL_FIELDS = ("system", "system_prompt"), ("tools", "functions")
FIELDS = (
    *_REQUEST_FIELDS,
    *_SYSTEM_FIELDS,
    *_TOOL_FIELDS,
    "chat_template_kwargs",
    "enable_thinking",
    "history",
)


def with_fields(given: Input, fields: dict[str, Any], ignored: list[str]) -> Input:
    """Takes a chat, and those of the record's `FIELDS` that are filled."""
    prompt, completion, options = given
    messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if is_messages(messages):
        messages = _with_context(_without_weights(messages, ignored), fields)
    if is_messages(completion):
        completion = _without_weights(completion, ignored)
    if not (options.assistant_only or options.generate):
        _check_all_are_trained(messages if completion is None else completion)
    return Input(messages, completion, _options(options, fields))


def _with_context(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    """Puts a record's `system` and `history` before its messages."""
    history = parsed_field("history", fields.get("history", []))
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise BadRecord(f"its history must be a list of [question, answer]. {without('history')}")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    system = messages[:1] if role_of(messages[0]) == "system" else []
    rest = messages[len(system) :]
    for name in filter(fields.__contains__, _SYSTEM_FIELDS):
        system = system or [{"role": "system", "content": fields[name]}]
        if (system[0].get("content") or system[0].get("value")) != fields[name]:
            raise BadRecord(f"its {name} differs from its system message. {without(name)}")
    return [*system, *earlier, *rest]


def _without_weights(messages: list[Any], ignored: list[str]) -> list[Any]:
    dropped = dict.fromkeys(key for key in WEIGHT_KEYS if key in ignored)
    return [each | dropped if isinstance(each, dict) else each for each in messages]


def _check_all_are_trained(messages: Any) -> None:
    for message in messages if is_messages(messages) else ():
        if role_of(message) == "assistant" and (key := untrained_by(message)):
            raise BadRecord(
                f"its {key} marks a turn of the assistant as not to be learnt. Give --ignore {key} "
                "to keep such turns, or begin a new store with --assistant-only to leave them out"
            )


def _options(usual: Options, fields: dict[str, Any]) -> Options:
    own = {
        name: fields[name] if name == "reasoning_effort" else _flag_or_json(name, fields[name])
        for name in _REQUEST_FIELDS
        if name in fields
    }
    for name in own:
        try:
            Options.read({name: own[name]})
        except TokenError as error:
            raise BadRecord(f"{error} {without(name)}") from None
    tools = [tool for name in _TOOL_FIELDS for tool in _of_type(list, name, fields)]
    variables = _of_type(dict, "chat_template_kwargs", fields)
    if "enable_thinking" in fields:
        switch = _flag_or_json("enable_thinking", fields["enable_thinking"])
        variables = {"enable_thinking": switch} | variables
    return usual.replace(**own, tools=tools, template_kwargs=usual.template_kwargs | variables)


def _of_type(kind: type, name: str, fields: dict[str, Any]) -> Any:
    if not isinstance(value := parsed_field(name, fields.get(name)) or kind(), kind):
        expected = "a list" if kind is list else "an object"
        raise BadRecord(
            f"its {name} must be {expected}, not {reprlib.repr(value)}. {without(name)}"
        )
    return value


def _flag_or_json(name: str, value: Any) -> Any:
    """Spreadsheets write TRUE, and pandas True."""
    is_flag = isinstance(value, str) and value.lower() in ("true", "false")
    return parsed_field(name, value.lower() if is_flag else value)
