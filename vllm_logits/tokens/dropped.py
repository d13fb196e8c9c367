"""Finds the parts of a chat that its template would silently leave out.

Each text, reasoning, tool call, tool and document is replaced by a marker, and that *outline* of
the chat is rendered. A marker that is missing from the result stands for a dropped part. Chats with
the same structure have the same outline, so its rendering is usually cached.
"""

import re
from collections.abc import Iterator

from vllm_logits.tokens.inputs import Message, Options, TokenError
from vllm_logits.tokens.markers import MARKERS, Marking, Site, opens_reasoning
from vllm_logits.tokens.messages import Chat, is_filled
from vllm_logits.tokens.rendering import Template

# A message field with such a name holds content, so its loss is an error. Others are metadata.
_CONTENT_KEYS = re.compile(
    r"tool_\w+|function\w*|reasoning\w*|thoughts?|analysis|context|documents?|value|text|refusal"
    r"|channel|recipient"
)


def check_dropped(template: Template, chat: Chat, options: Options) -> set[int]:
    """Refuses the chat if the template drops a part that matters, unless `allow_dropped` is set.

    Adds to `chat.warnings`, and returns the indexes of the messages that are dropped entirely.
    """
    marking, warnings = Marking(), chat.warnings
    outline, options = marking.outline(chat.messages, options)
    text = template.cached_text(outline, options)
    shown = set(map(int, MARKERS.findall(text)))
    lost = [site for number, site in enumerate(marking.sites) if number not in shown]
    # Tool results belong to the turn that called the tool, so that turn still counts as the last.
    last_turn = max((i for i, x in enumerate(chat.messages) if x["role"] != "tool"), default=0)
    names = []
    for site in lost:
        if site.kind == "reasoning" and site.message < last_turn:
            warnings["The chat template leaves out the reasoning of earlier turns"] = ""
        else:
            names.append(_describe(site, chat.messages))
    for name in _ignored_variables(template, outline, options, text):
        # Only `enable_thinking` may be ignored, and only if the prompt does not start reasoning.
        if name != "enable_thinking" or (options.add_generation_prompt and opens_reasoning(text)):
            names.append(f"the variable {name!r}")
        else:
            warnings["The chat template has no switch enable_thinking"] = ""
    for key in sorted(chat.unused_keys):
        if _CONTENT_KEYS.fullmatch(key):
            names.append(f"the field {key!r} of messages")
        else:
            warnings.setdefault("Messages have fields that no template is given", repr(key))
    if names and not options.allow_dropped:
        raise TokenError(
            f"The chat template leaves out {' and '.join(dict.fromkeys(names))}. Use a "
            "template that keeps all of the chat, with --chat-template FILE, or accept the "
            "loss with --allow-dropped (allow_dropped=True)."
        )
    warnings.update({f"The chat template leaves out {name}": "" for name in names})
    kept = {site.message for number, site in enumerate(marking.sites) if number in shown}
    return {site.message for site in lost} - kept


def _ignored_variables(
    template: Template, outline: list[Message], options: Options, text: bytes
) -> Iterator[str]:
    """Yields each variable that the template never names, and without which `text` is the same."""
    for name, value in options.template_kwargs.items():
        known = template.renderer.variables(options)
        if is_filled(value) and known is not None and name not in known:
            others = {key: x for key, x in options.template_kwargs.items() if key != name}
            if template.cached_text(outline, options.replace(template_kwargs=others)) == text:
                yield name


def _describe(site: Site, messages: list[Message]) -> str:
    """Returns the words by which an error or a warning names a dropped part."""
    if site.kind != "text":
        return "tool calls" if site.kind == "arguments" else site.kind
    message = messages[site.message]
    return "text beside a tool call" if "tool_calls" in message else f"{message['role']} messages"
