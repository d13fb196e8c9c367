"""Brings a conversation, in any of the usual layouts, into the form of vLLM's chat route."""

import json
import reprlib
from dataclasses import dataclass
from typing import Any

from vllm_logits.dump.items import BadRecord, Warnings
from vllm_logits.scoring.inputs import is_text_part

Message = dict[str, Any]

# Fields of a record that are also fields of a chat request, and that can change its tokens.
_REQUEST_FIELDS = (
    "documents",
    "reasoning_effort",
    "response_format",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
)
_SYSTEM_FIELDS, _TOOL_FIELDS = ("system", "system_prompt"), ("tools", "functions")
_MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
FIELDS = (
    *_REQUEST_FIELDS,
    *_SYSTEM_FIELDS,
    *_TOOL_FIELDS,
    *_MEDIA_FIELDS,
    "chat_template",
    "chat_template_kwargs",
    "enable_thinking",
    "history",
)
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
    "system": "system",
}
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_WEIGHT_KEYS = ("weight", "train", "training")
_RENDERED_KEYS = ("role", "content", "name", "tool_call_id", "refusal", "task", "tools")


@dataclass(frozen=True)
class Chat:
    """A conversation that is ready to be rendered.

    Attributes:
        options: The other fields of the request.
        first_reply: For a prompt with a completion, the index of the completion's first message.
        untrained: The indexes of messages that are marked as not to be learnt from.
    """

    messages: list[Message]
    options: dict[str, Any]
    first_reply: int | None
    untrained: frozenset[int]


def read(
    prompt: list[Any], completion: list[Any] | None, fields: dict[str, Any], warnings: Warnings
) -> Chat:
    """`fields` are the record's filled ones, of `FIELDS`."""
    for name in (*_MEDIA_FIELDS, "chat_template"):
        if name in fields:
            raise BadRecord(f"it has {name}, which dump cannot use. {without(name)}")
    given = [_as_object(each, "message") for each in (*prompt, *(completion or ()))]
    given = _with_context(given, fields)
    untrained = {i for i, m in enumerate(given) if any(m.get(key) == 0 for key in _WEIGHT_KEYS)}
    messages = [_message(each, warnings) for each in given]
    _link_tool_calls(messages)
    first_reply = None if completion is None else len(messages) - len(completion)
    return Chat(messages, _options(fields), first_reply, frozenset(untrained))


def of_alpaca(instruction: Any, context: Any, output: Any) -> tuple[list[Message], list[Message]]:
    """The question, and the answer if there is one."""
    if not all(isinstance(text, str | None) for text in (instruction, context, output)):
        raise BadRecord("its instruction, input and output must be texts")
    question = f"{instruction}\n\n{context}" if context and context.strip() else instruction
    answer = [] if output is None else [{"role": "assistant", "content": output}]
    return [{"role": "user", "content": question}], answer


def parsed(name: str, value: Any) -> Any:
    """A table holds a list or an object as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        hint = f". {without(name)}" if name in FIELDS else ""
        raise BadRecord(
            f"its {name} is not JSON ({error}). Write it with json.dumps{hint}"
        ) from None


def without(name: str) -> str:
    return f"To do without that field, give --ignore {name}"


def _with_context(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    """Puts a record's `system` and `history` before its messages."""
    history = parsed("history", fields.get("history", []))
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise BadRecord(f"its history must be a list of [question, answer]. {without('history')}")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    system = messages[:1] if messages[0].get("role", messages[0].get("from")) == "system" else []
    rest = messages[len(system) :]
    for name in filter(fields.__contains__, _SYSTEM_FIELDS):
        system = system or [{"role": "system", "content": fields[name]}]
        if system[0].get("content", system[0].get("value")) != fields[name]:
            raise BadRecord(f"its {name} differs from its system message. Keep one of them")
    return [*system, *earlier, *rest]


def _message(given: Message, warnings: Warnings) -> Message:
    own = {key: value for key, value in given.items() if value is not None}
    if "role" not in own and "from" in own:
        own = _from_sharegpt(own)
    if not isinstance(own.get("role"), str) or not ("content" in own or own["role"] == "assistant"):
        raise BadRecord(f"the message {reprlib.repr(given)} needs a role and a content")
    if own["role"] == "function":  # the older name, which templates do not know
        own["role"] = "tool"
    message = {key: own.pop(key) for key in _RENDERED_KEYS if key in own}
    if "content" in message:
        message["content"] = _content(message)
    if reasoning := [text for key in _REASONING_KEYS if (text := own.pop(key, None))]:
        message["reasoning"] = reasoning[0]
    calls = parsed("tool_calls", own.pop("tool_calls", None) or [])
    calls = calls if isinstance(calls, list) else [calls]
    calls = [*calls, own.pop("function_call")] if "function_call" in own else calls
    if calls:
        message["tool_calls"] = [_tool_call(call, warnings) for call in calls]
    if unknown := sorted(own.keys() - set(_WEIGHT_KEYS)):
        warnings["Messages have fields that vLLM gives to no template"] = reprlib.repr(unknown)
    return message


def _from_sharegpt(turn: Message) -> Message:
    speaker = turn.pop("from")
    if (role := _SHAREGPT_ROLES.get(str(speaker).lower())) is None:
        raise BadRecord(
            f"a turn is from {reprlib.repr(speaker)}, which is none of {', '.join(_SHAREGPT_ROLES)}"
        )
    if "value" in turn:
        turn["tool_calls" if speaker == "function_call" else "content"] = turn.pop("value")
    return turn | {"role": role}


def _content(message: Message) -> Any:
    content = message["content"]
    if isinstance(content, str) or (isinstance(content, list) and all(map(is_text_part, content))):
        return content
    is_parts = isinstance(content, list) and any(
        isinstance(part, dict) and "type" in part for part in content
    )
    if message["role"] == "tool" and not is_parts:
        return _as_json(content)
    raise BadRecord(
        f"the content {reprlib.repr(content)} must be a text, or a list of parts that are all text"
    )


def _tool_call(given: Any, warnings: Warnings) -> Message:
    call = _with_function(given, "tool call", _ARGUMENT_KEYS)
    filled = {key for key, value in call["function"].items() if value is not None}
    if "arguments" not in filled and (unknown := sorted(filled - {"name"})):
        raise BadRecord(f"a tool call has {reprlib.repr(unknown)}. Put these under arguments")
    arguments = call["function"].get("arguments") or {}
    if not isinstance(arguments, str):
        arguments = _as_json(arguments)
    try:
        _as_object(arguments, "arguments")
    except BadRecord:
        warnings["vLLM empties a tool call's arguments that are not a JSON object"] = ""
    return call | {"function": call["function"] | {"arguments": arguments}}


def _link_tool_calls(messages: list[Message]) -> None:
    """The chat route needs ids, which data sets often lack. Mistral's must have 9 characters."""
    unanswered: list[str] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                call["id"] = call.get("id") or f"call{(count := count + 1):05d}"
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            answered = message.setdefault("tool_call_id", unanswered[0])
            unanswered = [each for each in unanswered if each != answered]


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    options = {name: fields[name] for name in _REQUEST_FIELDS if name in fields}
    for name in options.keys() - {"reasoning_effort"}:
        options[name] = _flag_or_json(name, options[name])
    for name in filter(fields.__contains__, _TOOL_FIELDS):
        if not isinstance(tools := parsed(name, fields[name]) or [], list):
            raise BadRecord(
                f"its {name} must be a list, not {reprlib.repr(tools)}. {without(name)}"
            )
        if tools:
            own = [_with_function(tool, "tool", _SCHEMA_KEYS) for tool in tools]
            options["tools"] = options.get("tools", []) + own
    kwargs = _as_object(fields.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if "enable_thinking" in fields:
        kwargs = {
            "enable_thinking": _flag_or_json("enable_thinking", fields["enable_thinking"])
        } | kwargs
    return options | ({"chat_template_kwargs": kwargs} if kwargs else {})


def _flag_or_json(name: str, value: Any) -> Any:
    """Spreadsheets write TRUE, and pandas True."""
    is_flag = isinstance(value, str) and value.lower() in ("true", "false")
    return parsed(name, value.lower() if is_flag else value)


def _with_function(given: Any, name: str, synonyms: tuple[str, ...]) -> Message:
    """A tool or a call, which data sets also write without the outer object.

    Of `synonyms`, the first is the chat route's name for the function's main field.
    """
    own = _as_object(given, name)
    if "function" not in own:
        inner = {key: value for key, value in own.items() if key not in ("id", "type")}
        own = {key: own[key] for key in ("id", "type") if key in own} | {"function": inner}
    if not isinstance(own["function"], dict) or not isinstance(own["function"].get("name"), str):
        raise BadRecord(f"the {name} {reprlib.repr(given)} needs a function with a name")
    function = own["function"]
    if found := next((key for key in synonyms if function.get(key) is not None), None):
        function = {
            synonyms[0] if key == found else key: x
            for key, x in function.items()
            if key == found or key != synonyms[0]
        }
    return own | {"function": function, "type": own.get("type") or "function"}


def _as_object(given: Any, name: str) -> Message:
    if not isinstance(value := parsed(name, given), dict):
        raise BadRecord(f"the {name} {reprlib.repr(given)} must be an object")
    return value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
