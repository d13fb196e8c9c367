"""Shows where a chat template puts each part of a chat, by rendering the chat with markers in it.

A template is a program. It may move, trim or drop a text, and may render a turn differently once
others follow. Searching its output for a message's text would not do either, since two messages
may be equal, and a text may spell the template's own special tokens.

A *marker* is a numbered nonsense word, such as "zqx7xqz", which a template copies like any other.
`Marking.outline` puts markers in place of a chat's parts, so that missing markers show what is
dropped. `Marking.mark` adds markers to the real texts, so that their offsets show where turns are.
"""

import re
from collections import defaultdict
from typing import Literal, NamedTuple

from vllm_logits.tokens.inputs import Message, Options

MARKER = "zqx{}xqz"
MARKERS = re.compile(rb"zqx(\d+)xqz")
# These tags enclose reasoning that is written inside a message's content.
_CLOSER_OF = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_OPENING_TAGS = "|".join(map(re.escape, _CLOSER_OF))
CLOSES_REASONING = re.compile("|".join(map(re.escape, _CLOSER_OF.values())))
REASONING_TAG = re.compile(f"({_OPENING_TAGS}|{CLOSES_REASONING.pattern})")
# This matches the start of an ordinary word, where a marker breaks no JSON, tag or /command.
_WORD = re.compile(r'(?<![^\s"])(?!true|false|null)[^\W\d_]')
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_SPACE = re.compile(rb"\s*")
_CHANGED_BY_MARKERS = "the template treats a text differently by what it holds"

Kind = Literal["text", "reasoning", "tool calls", "arguments", "tools", "documents"]


class Site(NamedTuple):
    """Where a marker was put. `message` is a message's index, or -1 for a tool or a document."""

    message: int
    kind: Kind


class Marking:
    """Puts markers into copies of messages. `sites[n]` says where marker n was put."""

    def __init__(self) -> None:
        self.sites: list[Site] = []

    def add(self, message: int, kind: Kind) -> str:
        """Returns a new marker for this part of this message."""
        self.sites.append(Site(message, kind))
        return MARKER.format(len(self.sites) - 1)

    def mark(self, message: Message, index: int, is_dropped: bool) -> Message:
        """Returns the message with markers before and after all that the assistant wrote.

        Another role's text gets one marker, which limits the search for the turns beside it. An
        empty answer gets one too, if it has no tool calls or the whole message `is_dropped`.
        """
        if message["role"] != "assistant":
            texts = [_WORD.sub(self.add(index, "text") + r"\g<0>", x, 1) for x in texts_of(message)]
            return with_texts(message, texts)
        marked = self._assistant(message, index, keeps_text=True)
        texts = texts_of(marked) or [""]
        is_blank = not CLOSES_REASONING.split(texts[-1])[-1].strip()
        if is_blank and (is_dropped or "tool_calls" not in message):
            marked = with_texts(marked, [*texts[:-1], texts[-1] + self.add(index, "text")])
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def outline(self, messages: list[Message], options: Options) -> tuple[list[Message], Options]:
        """Replaces every part by a marker and renumbers call ids, to leave only the structure."""
        outline = []
        call_ids: dict[str, str] = defaultdict(lambda: f"call{len(call_ids):05d}")
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                own = self._assistant(message, index, keeps_text=False)
            else:
                texts = [self.add(index, "text") if x.strip() else x for x in texts_of(message)]
                own = with_texts(message, texts)
            if "tool_calls" in message:
                own["tool_calls"] = [
                    self.stub_call(index, call_ids[call["id"]]) for call in message["tool_calls"]
                ]
            if "tool_call_id" in message:
                own["tool_call_id"] = call_ids[message["tool_call_id"]]
            if "tools" in message:
                own["tools"] = [stub_tool(self.add(index, "tools"))]
            outline.append(own)
        tools = [stub_tool(self.add(-1, "tools")) for _ in options.tools]
        documents = [dict.fromkeys(x, self.add(-1, "documents")) for x in options.documents]
        return outline, options.replace(tools=tools, documents=documents)

    def stub_call(self, index: int, call_id: str) -> Message:
        """Returns a tool call whose name and only argument are markers."""
        name, value = self.add(index, "tool calls"), self.add(index, "arguments")
        function = {"name": name, "arguments": f'{{"query": "{value}"}}'}
        return {"id": call_id, "type": "function", "function": function}

    def _assistant(self, message: Message, index: int, keeps_text: bool) -> Message:
        """Encloses the assistant's texts and reasoning in markers, or replaces them by markers."""

        def enclosed(text: str, kind: Kind) -> str:
            # Templates trim white space, so the markers go inside it.
            if not (core := text.strip()):
                return text
            if not keeps_text:
                return self.add(index, kind)
            return text.replace(core, self.add(index, kind) + core + self.add(index, kind), 1)

        def with_reasoning_inside(text: str) -> str:
            # The split alternates texts and tags. Texts before the last closing tag are reasoning.
            pieces = REASONING_TAG.split(text)
            tags = range(1, len(pieces), 2)
            last_closer = max((i for i in tags if CLOSES_REASONING.match(pieces[i])), default=0)
            for i in range(0, len(pieces), 2):
                pieces[i] = enclosed(pieces[i], "reasoning" if i < last_closer else "text")
            return "".join(pieces)

        marked = with_texts(message, list(map(with_reasoning_inside, texts_of(message))))
        if "reasoning" in message:
            marked["reasoning"] = enclosed(message["reasoning"], "reasoning")
        return marked

    def _call(self, call: Message, index: int) -> Message:
        """Marks a call's name, and the end of each argument whose text could end the turn."""

        def ended(string: re.Match[str]) -> str:
            is_word = re.fullmatch(r"\w*", string[1])
            return string[0] if is_word else f'"{string[1]}{self.add(index, "arguments")}"'

        name = self.add(index, "tool calls") + call["function"]["name"]
        arguments = _JSON_STRING.sub(ended, call["function"]["arguments"])
        return call | {"function": call["function"] | {"name": name, "arguments": arguments}}


def stub_tool(name: str) -> Message:
    query = {"type": "string", "description": "A query."}
    parameters = {"type": "object", "properties": {"query": query}, "required": ["query"]}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def texts_of(message: Message) -> list[str]:
    content = message.get("content", [])
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def with_texts(message: Message, texts: list[str]) -> Message:
    """Returns a copy of the message with these texts, as a string or as parts like the original."""
    if isinstance(message.get("content"), list):
        return message | {"content": [{"type": "text", "text": text} for text in texts]}
    return message | ({"content": texts[0]} if texts else {})


def locate(marked: bytes, plain: bytes) -> dict[int, int]:
    """Maps each marker's number to its offset in the rendering without markers, in text order.

    The text between the markers must add up to `plain`, or else this raises a LookupError.
    """
    pieces, offsets, at = MARKERS.split(marked), dict[int, int](), 0
    for piece, number in zip(pieces[:-1:2], pieces[1::2], strict=True):
        at = _skip(plain, at, piece)
        # A marker can appear twice, as when a template repeats a tool's name above its result.
        offsets.setdefault(int(number), at)
    if plain[_skip(plain, at, pieces[-1]) :].strip():
        raise LookupError(_CHANGED_BY_MARKERS)
    return offsets


def _skip(text: bytes, at: int, piece: bytes) -> int:
    """Returns the offset after `piece`, which must come next in `text` but for white space.

    A marker may gain white space beside it: SentencePiece puts a space after a special token, and
    some templates put a line break before any text that is not empty.
    """
    if text.startswith(piece, at):
        return at + len(piece)
    if core := piece.strip():
        at = after_space(text, at)
        if not text.startswith(core, at):
            raise LookupError(_CHANGED_BY_MARKERS)
        at += len(core)
    space = piece[len(piece.rstrip()) :]
    return at + max(n for n in range(len(space) + 1) if text.startswith(space[:n], at))


def opens_reasoning(prompt: bytes) -> bool:
    """Returns whether a prompt ends with a tag that opens reasoning, such as <think>."""
    return bool(re.search(rf"({_OPENING_TAGS})\s*$".encode(), prompt[-32:]))


def missing_closer(content: str) -> str:
    """Returns the closing tag if the content opens reasoning and never closes it."""
    opener = re.match(rf"\s*({_OPENING_TAGS})", content)
    return _CLOSER_OF[opener[1]] if opener and not CLOSES_REASONING.search(content) else ""


def after_space(text: bytes, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
