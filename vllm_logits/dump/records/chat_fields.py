"""Reads the fields that stand beside a record's messages, such as its tools and system prompt."""

import reprlib
from typing import Any

from vllm_logits.dump.readers.items import BadRecord, ignore_hint, parse_field
from vllm_logits.tokens import Input, Options, TokenError
from vllm_logits.tokens.inputs import Message, is_messages
from vllm_logits.tokens.messages import WEIGHT_KEYS, exclusion_key, role_of

# These have the same meaning as in a request to vLLM's chat route, and can change the tokens.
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
    """Returns the chat with `fields` applied, which are the record's `FIELDS` that are filled."""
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
    history = parse_field("history", fields.get("history", []))
    if not (isinstance(history, list) and all(type(x) is list and len(x) == 2 for x in history)):
        hint = ignore_hint("history")
        raise BadRecord(f"its history must be a list of [question, answer]. {hint}")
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
            raise BadRecord(f"its {name} differs from its system message. {ignore_hint(name)}")
    return [*system, *earlier, *rest]


def _without_weights(messages: list[Any], ignored: list[str]) -> list[Any]:
    dropped = dict.fromkeys(key for key in WEIGHT_KEYS if key in ignored)
    return [each | dropped if isinstance(each, dict) else each for each in messages]


def _check_all_are_trained(messages: Any) -> None:
    for message in messages if is_messages(messages) else ():
        if role_of(message) == "assistant" and (key := exclusion_key(message)):
            raise BadRecord(
                f"its {key} marks a turn of the assistant as not to be learnt. Give --ignore {key} "
                "to keep such turns, or begin a new store with --assistant-only to leave them out"
            )


def _options(base: Options, fields: dict[str, Any]) -> Options:
    """Returns the run's options, overridden by those in the record's fields."""
    own = {}
    for name in filter(fields.__contains__, _REQUEST_FIELDS):
        own[name] = fields[name] if name == "reasoning_effort" else _parse_cell(name, fields[name])
        try:
            Options.read({name: own[name]})
        except TokenError as error:
            raise BadRecord(f"{error} {ignore_hint(name)}") from None
    tools = [tool for name in _TOOL_FIELDS for tool in _of_type(list, name, fields)]
    variables = _of_type(dict, "chat_template_kwargs", fields)
    if "enable_thinking" in fields:
        switch = _parse_cell("enable_thinking", fields["enable_thinking"])
        variables = {"enable_thinking": switch} | variables
    return base.replace(**own, tools=tools, template_kwargs=base.template_kwargs | variables)


def _of_type(kind: type, name: str, fields: dict[str, Any]) -> Any:
    if not isinstance(value := parse_field(name, fields.get(name)) or kind(), kind):
        expected = "a list" if kind is list else "an object"
        raise BadRecord(
            f"its {name} must be {expected}, not {reprlib.repr(value)}. {ignore_hint(name)}"
        )
    return value


def _parse_cell(name: str, value: Any) -> Any:
    """Decodes a JSON cell. A boolean may have any case: spreadsheets write TRUE, pandas True."""
    is_flag = isinstance(value, str) and value.lower() in ("true", "false")
    return parse_field(name, value.lower() if is_flag else value)
