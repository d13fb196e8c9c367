"""Conversations, and chat templates that behave like those of well-known models.

Given `on` and `off`, a template puts them around what the assistant would have generated. Tests
use that as the truth, and `dump` never sees it.
"""

import shutil
from pathlib import Path

from vllm_logits.tokens import Options

CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }} "
    "{{ c.function.arguments | tojson }}</tool_call>{% endfor %}"
)
TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
TEMPLATES = {
    # Reasoning stays only after the last question, and the last turn always has the tags.
    "reasoning": TOOLS
    + "{% set last = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}<assistant>{{ '\\n' }}{{ on }}"
    "{% if loop.index0 > last.user and (loop.last or m.reasoning) and enable_thinking != false %}"
    "<think>{{ m.reasoning or '' }}</think>{% endif %}{{ m.content }}"
    + CALLS
    + "<eos>{{ off }}{% else %}<user>{{ m.role }}: {{ m.content }}<eos>{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{{ '\\n' }}{% endif %}",
    # No special tokens, and trimmed texts.
    "plain": TOOLS
    + "{% for m in messages %}{{ m.role | title }}:{% if m.role == 'assistant' %}{{ on }} "
    "{{ m.content | trim }}"
    + CALLS
    + "{{ '\\n\\n' }}{{ off }}{% else %} {{ m.content | trim }}{{ '\\n\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}",
    # It takes content as parts, has no generation prompt, and moves the system message to the
    # last question.
    "moving": "{% set last = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ on }}"
    "{% for part in m.content %}{{ part.text }}{% endfor %}"
    + CALLS
    + "<eos>{{ off }}{% elif m.role == 'tool' %}[result]{{ m.content }}[/result]"
    "{% elif m.role == 'user' %}[ask]{% if loop.index0 == last.user %}"
    + TOOLS
    + "{% if messages[0].role == 'system' %}{{ messages[0].content[0].text }} {% endif %}"
    "{% endif %}{% for part in m.content %}{{ part.text }}|{% endfor %}[/ask]{% endif %}"
    "{% endfor %}",
    # The generation prompt opens the reasoning, which is cut from every turn. The last turn has
    # its own end token.
    "forced": "{% for m in messages %}{% if m.role == 'assistant' %}<assistant>{{ on }}"
    "{{ m.content.split('</think>')[-1] }}"
    + CALLS
    + "{{ '<image>' if loop.last and not m.tool_calls else '<eos>' }}{{ off }}{% else %}"
    "<user>{{ m.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<assistant><think>{{ '\\n' }}{% endif %}",
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, id_="call00001"):
    return {"id": id_, "type": "function", "function": {"name": "dim", "arguments": arguments}}


LEVEL = {"type": "object", "properties": {"level": {"type": "integer"}}}
TOOL = {
    "type": "function",
    "function": {"name": "dim", "description": "Dims.", "parameters": LEVEL},
}
HELLO = [turn("user", "Hi"), turn("assistant", "Hello")]
WITH_CALL = [
    turn("user", "Darker"),
    turn("assistant", None, tool_calls=[call('{"level": 3}')], reasoning="Use the tool."),
    turn("tool", "done", tool_call_id="call00001"),
    turn("assistant", "It is dim."),
]
# As the chat route takes them.
CONVERSATIONS = [
    {"messages": HELLO},
    {
        "messages": [
            turn("system", "Be brief."),
            *HELLO,
            turn("user", "café?"),
            turn("assistant", "日本 "),
        ]
    },
    {"messages": WITH_CALL, "tools": [TOOL]},
    {"messages": [*WITH_CALL, *HELLO], "tools": [TOOL]},
    {"messages": [turn("user", [{"type": "text", "text": t} for t in "ab"]), HELLO[1]]},
    {"messages": [HELLO[0], turn("assistant", [{"type": "text", "text": "Yo"}])]},
    {"messages": [HELLO[0], turn("assistant", "Hello", reasoning="A greeting.")]},
    {"messages": [HELLO[0], turn("assistant", "<think>\nA greeting.\n</think>\n\nHello")]},
    {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [*HELLO, turn("user", "Hello"), turn("assistant", "Hi"), turn("user", "Bye")]},
]


def with_template(model, folder, template):
    """A copy of a model's folder."""
    shutil.copytree(model, folder)
    Path(folder, "chat_template.jinja").write_text(template)
    return str(folder)


def assistant_mask(teacher, record):
    """For each of the record's tokens, whether the template marks it. Each byte is a token."""
    kwargs = record.get("chat_template_kwargs", {}) | {"on": "\x01", "off": "\x02"}
    options = Options(tools=record.get("tools", []), template_kwargs=kwargs)
    [on], [off] = map(teacher.tokenizer.encode, "\x01\x02")
    mask, inside = [], False
    for token_id in teacher.encode._chats._template.renderer.render(record["messages"], options):
        if token_id in (on, off):
            inside = token_id == on
        else:
            mask.append(inside)
    return mask
