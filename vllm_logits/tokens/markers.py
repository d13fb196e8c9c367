"""Shows where a chat template puts each part of a chat, by rendering it with marker words in it.

A template is a program, which may move, trim or drop a text, and may render a turn differently once
others follow it. Markers find the parts without knowing the template, and even in a text that
spells the template's own special tokens.
"""

import re
from typing import Any, Literal, NamedTuple

from vllm_logits.tokens.inputs import Message, Options

MARKER = "zqx{}xqz"
MARKERS = re.compile(rb"zqx(\d+)xqz")
# The tags around reasoning that is written inside a message's content.
_CLOSER_OF = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_OPENING_TAGS = "|".join(map(re.escape, _CLOSER_OF))
CLOSES_REASONING = re.compile("|".join(map(re.escape, _CLOSER_OF.values())))
REASONING_TAG = re.compile(f"({_OPENING_TAGS}|{CLOSES_REASONING.pattern})")
# A marker before an ordinary word leaves JSON valid, and tags and commands whole.
_WORD = re.compile(r'(?<![^\s"])(?!true|false|null)[^\W\d_]')
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_SPACE = re.compile(rb"\s*")

Kind = Literal["text", "reasoning", "call", "arguments", "tool", "document"]


class Part(NamedTuple):
    """What a marker stands in. `message` is an index, or -1 for a tool or a document."""

    message: int
    kind: Kind


class Marking:
    """Puts markers into copies of messages. `parts[n]` says where marker n is."""

    def __init__(self) -> None:
        self.parts: list[Part] = []

    def add(self, message: int, kind: Kind) -> str:
        self.parts.append(Part(message, kind))
        return MARKER.format(len(self.parts) - 1)

    def around_texts(self, message: Message, index: int, looks_empty: bool = False) -> Message:
        """Keeps every text, and encloses all that the assistant wrote in markers.

        Another role's text gets at most one. A turn with nothing in it gets one too, as does a turn
        that `looks_empty` because the template drops what it has.
        """
        if message["role"] != "assistant":
            texts = [_WORD.sub(self.add(index, "text") + r"\g<0>", x, 1) for x in texts_of(message)]
            return with_texts(message, texts)
        marked = self._assistant(message, index, keeps_text=True)
        texts = texts_of(marked) or [""]
        is_blank = not CLOSES_REASONING.split(texts[-1])[-1].strip()
        if is_blank and (looks_empty or "tool_calls" not in message):
            marked = with_texts(marked, [*texts[:-1], texts[-1] + self.add(index, "text")])
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def in_place_of_texts(self, messages: list[Message]) -> list[Message]:
        """Keeps only the chat's shape, which many chats share, so that a result can be cached."""
        outline, call_ids = [], dict[str, str]()

        def renumbered(call_id: str) -> str:
            return call_ids.setdefault(str(call_id), f"call{len(call_ids):05d}")

        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                own = self._assistant(message, index, keeps_text=False)
            else:
                texts = [self.add(index, "text") if x.strip() else x for x in texts_of(message)]
                own = with_texts(message, texts)
            if "tool_calls" in message:
                own["tool_calls"] = [
                    self.stub_call(index, renumbered(call["id"])) for call in message["tool_calls"]
                ]
            if "tool_call_id" in message:
                own["tool_call_id"] = renumbered(message["tool_call_id"])
            if "tools" in message:
                own["tools"] = [stub_tool(self.add(index, "tool"))]
            outline.append(own)
        return outline

    def in_place_of_options(self, options: Options) -> Options:
        return options.replace(
            tools=[stub_tool(self.add(-1, "tool")) for _ in options.tools],
            documents=[
                dict.fromkeys(document, self.add(-1, "document")) for document in options.documents
            ],
        )

    def stub_call(self, index: int, call_id: str) -> Message:
        name, value = self.add(index, "call"), self.add(index, "arguments")
        function = {"name": name, "arguments": f'{{"query": "{value}"}}'}
        return {"id": call_id, "type": "function", "function": function}

    def _assistant(self, message: Message, index: int, keeps_text: bool) -> Message:
        def enclosed(text: str, kind: Kind) -> str:
            # Templates trim white space, so the markers go inside it.
            if not (core := text.strip()):
                return text
            if not keeps_text:
                return self.add(index, kind)
            first = len(text) - len(text.lstrip())
            inner = self.add(index, kind) + core + self.add(index, kind)
            return text[:first] + inner + text[first + len(core) :]

        def with_reasoning_inside(text: str) -> str:
            # Texts are at the even places, and tags at the odd ones.
            pieces = REASONING_TAG.split(text)
            closers = [i for i in range(1, len(pieces), 2) if CLOSES_REASONING.match(pieces[i])]
            for i in range(0, len(pieces), 2):
                pieces[i] = enclosed(
                    pieces[i], "reasoning" if closers and i < closers[-1] else "text"
                )
            return "".join(pieces)

        marked = with_texts(message, list(map(with_reasoning_inside, texts_of(message))))
        if "reasoning" in message:
            marked["reasoning"] = enclosed(message["reasoning"], "reasoning")
        return marked

    def _call(self, call: Message, index: int) -> Message:
        """Marks the name, and each string among the arguments that could spell the turn's end."""

        def ended(string: re.Match[str]) -> str:
            is_word = re.fullmatch(r"\w*", string[1])
            return string[0] if is_word else f'"{string[1]}{self.add(index, "arguments")}"'

        name = self.add(index, "call") + call["function"]["name"]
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
    """Returns a copy of the message with these texts, in the form that its content has."""
    if isinstance(message.get("content"), list):
        return message | {"content": [{"type": "text", "text": text} for text in texts]}
    return message | ({"content": texts[0]} if texts else {})


def locate(marked: bytes, plain: bytes) -> dict[int, int] | None:
    """Returns each marker's offset in the plain rendering, by its number and in their order.

    Returns None if the markers have changed anything else that the template wrote.
    """
    pieces: list[Any] = MARKERS.split(marked)
    offsets: dict[int, int] = {}
    at: int | None = 0
    for piece, number in zip(pieces[::2], [*pieces[1::2], None], strict=True):
        if (at := _skip(plain, at or 0, piece)) is None:
            return None
        if number is not None:  # A tool's name may be repeated above its result.
            offsets.setdefault(int(number), at)
    return None if plain[at:].strip() else offsets


def _skip(text: bytes, at: int, piece: bytes) -> int | None:
    """Returns the offset after `piece`, which must come next in `text`.

    A marker may gain white space beside it: SentencePiece puts a space after a special token, and
    some templates put a line break before any text that is not empty.
    """
    if text.startswith(piece, at):
        return at + len(piece)
    if core := piece.strip():
        at = after_space(text, at)
        if not text.startswith(core, at):
            return None
        at += len(core)
    space = piece[len(piece.rstrip()) :]
    return at + max(n for n in range(len(space) + 1) if text.startswith(space[:n], at))


def opens_reasoning(prompt: bytes) -> bool:
    """Whether a prompt ends where the model is to begin its reasoning."""
    return bool(re.search(rf"({_OPENING_TAGS})\s*$".encode(), prompt[-32:]))


def missing_closer(content: str) -> str:
    """Returns the tag that would close the reasoning with which a content begins, if it is open."""
    opener = re.match(rf"\s*({_OPENING_TAGS})", content)
    return _CLOSER_OF[opener[1]] if opener and not CLOSES_REASONING.search(content) else ""


def after_space(text: bytes, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
