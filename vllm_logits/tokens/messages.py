"""Converts messages and tools from the formats of data sets into that of vLLM's chat route."""

import json
import reprlib
from typing import Any, NamedTuple

from vllm_logits.tokens.inputs import Content, Message, TokenError, Warnings, is_messages
from vllm_logits.tokens.media import USE_CHAT

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
# vLLM passes these fields of a message on to the template as they are.
_RENDERED_KEYS = ("name", "tool_call_id", "task", "tools")
WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask")
MEDIA_KEYS = (
    "pixel_values",
    "pixel_values_videos",
    "input_features",
    *(
        f"{kind}{suffix}{plural}"
        for kind in ("image", "img", "audio", "video")
        for suffix in ("", "_url", "_path", "_file")
        for plural in ("", "s")
    ),
)


class Chat(NamedTuple):
    """A conversation whose messages are in the format of vLLM's chat route."""

    messages: list[Message]
    num_prompt: int  # This many messages belong to the prompt, and the rest to the completion.
    untrained: set[int]  # The data set excludes the messages at these indexes from training.
    unused_keys: set[str]  # Messages had these fields, which vLLM passes to no template.
    warnings: Warnings  # Encoding adds to these. Copies made by `_replace` share them.


def read_chat(prompt: Content, completion: Content | None) -> Chat:
    """Reads a pair of which at least one is messages. A completion of text or ids is left out."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not is_messages(prompt):
        raise TokenError("Messages cannot follow token ids. Give both as messages, or both as ids.")
    count, answer = len(prompt), completion if is_messages(completion) else []
    given = [dict(as_object(each, "message")) for each in prompt + answer]
    messages = list(map(_take_message, given))
    # Preference data sets often repeat the prompt at the start of each answer.
    if messages[count : 2 * count] == messages[:count]:
        del messages[count : 2 * count], given[count : 2 * count]
    if answer and [each["role"] for each in messages[count : count + 1]] != ["assistant"]:
        raise TokenError(
            "A completion of messages must begin with a turn of the assistant. If it is a "
            "whole chat, give it alone, with --assistant-only (assistant_only=True)."
        )
    _link_tool_calls(messages)
    untrained = {i for i, rest in enumerate(given) if exclusion_key(rest)}
    unused = {key for rest in given for key, value in rest.items() if is_filled(value)}
    return Chat(messages, count, untrained, unused - {*WEIGHT_KEYS}, {})


def read_tools(tools: list[Any]) -> list[Message]:
    return [_with_function(tool, "tool", _SCHEMA_KEYS) for tool in tools]


def exclusion_key(message: Message) -> str | None:
    """Returns the field that excludes a message from training, such as a weight of 0, if any."""
    zeros = ("0", "0.0", "false")
    return next((key for key in WEIGHT_KEYS if str(message.get(key)).lower() in zeros), None)


def role_of(message: Any) -> str | None:
    if not isinstance(message, dict):
        return None
    return _ROLES.get(str(message.get("role") or message.get("from")).strip().lower())


def as_object(given: Any, name: str) -> Message:
    if not isinstance(value := parse_json(f"The {name}", given), dict):
        raise TokenError(f"The {name} {reprlib.repr(given)} must be an object.")
    return value


def parse_json(subject: str, value: Any) -> Any:
    """Parses the value if it is a string, since tables hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise TokenError(f"{subject} is not JSON ({error}). Write it with json.dumps.") from None


def is_filled(value: Any) -> bool:
    """Returns whether a field holds anything. NaN does not, as pandas gives it for empty cells."""
    return value not in (None, "", [], {}, "[]") and value == value


def _take_message(given: Message) -> Message:
    """Returns the message in vLLM's form, and removes from `given` each field that it used."""
    shown, role = dict(given), role_of(given)
    speaker = _take(given, "role", "from")
    if speaker is not None and role is None:
        raise TokenError(
            f"A message is from {reprlib.repr(speaker)}, which is none of {', '.join(_ROLES)}. "
            "Rename that role."
        )
    content = _take(given, "content", "value", "text", "refusal")
    if role is None or (content is None and role != "assistant"):
        raise TokenError(f"The message {reprlib.repr(shown)} needs a role and a content.")
    if media := [key for key in MEDIA_KEYS if is_filled(given.get(key))]:
        raise TokenError(f"A message has {media[0]}, which is not text. {USE_CHAT}")
    message = {"role": role} | {
        key: given.pop(key) for key in _RENDERED_KEYS if is_filled(given.get(key))
    }
    if "tool_call_id" in message:
        message["tool_call_id"] = str(message["tool_call_id"])
    listed = _take(given, "tool_calls", "function_call") or []
    calls = _as_list(parse_json("The tool_calls", listed))
    if str(speaker).lower() == "function_call" and not calls:
        calls, content = _as_list(parse_json("The tool_calls", content)), None
    thoughts = [text for key in _REASONING_KEYS if (text := given.pop(key, None))]
    if content is not None and (content := _content(content, role, thoughts)):
        message["content"] = content
    if not all(isinstance(text, str) for text in thoughts):
        raise TokenError(f"The reasoning {reprlib.repr(thoughts)} must be a text.")
    if (thoughts or calls) and role != "assistant":
        raise TokenError(f"A message of the {role} has reasoning or tool calls. Remove them.")
    if thoughts:
        message["reasoning"] = "\n".join(dict.fromkeys(thoughts))
    if calls:
        message["tool_calls"] = list(map(_tool_call, calls))
    else:
        message.setdefault("content", "")
    return message


def _take(fields: Message, *synonyms: str) -> Any:
    """Removes and returns the first of these fields that has a value."""
    return next((fields.pop(key) for key in synonyms if fields.get(key) is not None), None)


def _content(content: Any, role: str, thoughts: list[Any]) -> str | list[Message]:
    """Returns a text or a list of text parts. Reasoning parts are appended to `thoughts`."""
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else []
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if role == "tool" and not any(kind in (*_TEXT_PARTS, *MEDIA_KEYS) for kind in kinds):
        return _as_json(content)  # The tool's result is structured data, not a list of parts.
    texts = []
    for part, kind in zip(parts, kinds, strict=True):
        text = _take(dict(part), "text", str(kind), "value", "content") if kind else part
        if kind in _REASONING_KEYS:
            thoughts.append(text)
        elif kind in (None, *_TEXT_PARTS) and isinstance(text, str):
            texts.append({"type": "text", "text": text})
        else:
            raise TokenError(f"The part {reprlib.repr(part)} is not text. {USE_CHAT}")
    if not isinstance(content, list):
        raise TokenError(f"The content {reprlib.repr(content)} must be a text or a list of parts.")
    # One part or none becomes a string, which more templates accept than a list.
    texts = [part for part in texts if part["text"]]
    return texts if len(texts) > 1 else "".join(part["text"] for part in texts)


def _tool_call(given: Any) -> Message:
    """Returns a tool call in vLLM's form, in which the arguments are JSON text."""
    call = _with_function(given, "tool call", _ARGUMENT_KEYS)
    filled = {key for key, value in call["function"].items() if value is not None}
    if "arguments" not in filled and (unknown := sorted(filled - {"name"})):
        raise TokenError(f"A tool call has {reprlib.repr(unknown)}. Put these under arguments.")
    arguments = call["function"].get("arguments") or {}
    text = arguments if isinstance(arguments, str) else _as_json(arguments)
    as_object(text, "text of a tool call's arguments")  # vLLM would render anything else as {}.
    return call | {"function": call["function"] | {"arguments": text}}


def _link_tool_calls(messages: list[Message]) -> None:
    """Adds the call ids that vLLM needs and data sets often lack. Mistral needs 9 characters."""
    unanswered: list[str] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                given = call.get("id")
                call["id"] = str(given) if is_filled(given) else f"call{(count := count + 1):05d}"
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            answered = message.setdefault("tool_call_id", unanswered[0])
            unanswered = [each for each in unanswered if each != answered]


def _with_function(given: Any, name: str, synonyms: tuple[str, ...]) -> Message:
    """Returns a tool or a call with the outer {"function": ...}, which data sets often omit.

    The function's schema or arguments may have any name in `synonyms`, and get the first.
    """
    own = as_object(given, name)
    if "function" not in own:
        inner = {key: value for key, value in own.items() if key not in ("id", "type")}
        own = {key: own[key] for key in ("id", "type") if key in own} | {"function": inner}
    if not isinstance(own["function"], dict) or not isinstance(own["function"].get("name"), str):
        raise TokenError(f"The {name} {reprlib.repr(given)} needs a function with a name.")
    function = own["function"]
    if found := next((key for key in synonyms if function.get(key) is not None), None):
        function = {
            synonyms[0] if key == found else key: x
            for key, x in function.items()
            if key == found or key != synonyms[0]
        }
    return own | {"function": function, "type": own.get("type") or "function"}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
