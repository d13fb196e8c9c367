"""Finds the assistant's turns among a conversation's tokens, under any chat template.

A template may render a turn differently once others follow it, so the start of a conversation need
not give the start of its tokens. Instead the conversation is rendered again, with a marker at the
end of each message's text, which shows where those end. What the template puts after a marker, to
open a turn or to close one, is learnt from the conversation up to there, with its texts left out.
"""

import bisect
import functools
import itertools
import json
import re
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm_logits.dump.chat_layouts import Chat, Message
from vllm_logits.dump.items import BadRecord

# Takes messages, a request's other fields, and whether to add the generation prompt.
Render = Callable[[list[Message], dict[str, Any], bool], list[int]]

_MARKER, _MARKERS = "zqxj{}jxqz", re.compile(rb"zqxj(\d+)jxqz")
_CLOSING_BYTES = 24  # of a turn with tool calls; few enough to lie after any reasoning
_HARMONY_OPENING = [b"<|start|>", b"assistant"]  # gpt-oss's renderer always ends with it


class _Spelled(NamedTuple):
    """Tokens as their vocabulary entries, which do not depend on how a text was split."""

    ids: list[int]
    text: bytes
    ends: list[int]


class _Lost(Exception):
    """Takes the index of a message that could not be found."""


class TurnFinder:
    def __init__(self, render: Render, tokenizer: Any) -> None:
        self._render, self._tokenizer = render, tokenizer
        self._spell = functools.cache(self._entry)
        self._is_space = functools.cache(lambda id_: not self._decode(id_, False).strip())
        self._is_special = functools.cache(lambda id_: not self._decode(id_, True))
        # Without their texts, most conversations are the same.
        self._ending = functools.lru_cache(maxsize=256)(self._render_ending)

    def find(self, chat: Chat, ids: list[int], turns: list[int]) -> list[tuple[int, int]]:
        """The first token and the stop of each turn, which is given by its message's index.

        A turn runs from the end of the generation prompt through its end-of-turn token.
        """
        whole = self._spelled(ids)
        try:
            ends = self._text_ends(chat, whole.text)
            outline = [_with_marker(m, index, False) for index, m in enumerate(chat.messages)]
            spans = [self._span(outline, chat.options, turn, whole, ends) for turn in turns]
        except _Lost as lost:
            message = chat.messages[lost.args[0]]
            raise BadRecord(
                f"the {message['role']}'s message {reprlib.repr(message.get('content'))} cannot be "
                "found in what the chat template makes of it, "
                "so the assistant's tokens are unknown. Give input_ids with labels instead"
            ) from None
        return [self._tokens(whole, start, stop) for start, stop in spans]

    def _tokens(self, whole: _Spelled, start: int, stop: int) -> tuple[int, int]:
        """A token that spans a boundary is the assistant's."""
        last = bisect.bisect_left(whole.ends, stop)
        # GLM closes no turn. The model ends one by generating the token that opens the next.
        if [self._is_special(id_) for id_ in whole.ids[last : last + 2]] == [False, True]:
            last += 1
        return bisect.bisect_right(whole.ends, start), last + 1

    def _text_ends(self, chat: Chat, whole: bytes) -> dict[int, int]:
        """Where each message's text ends, for those that have one that the template shows."""
        marked = [_with_marker(message, index, True) for index, message in enumerate(chat.messages)]
        text = self._spelled(self._render(marked, chat.options, False)).text
        between, ends, offset = _MARKERS.split(text), {}, 0
        for before, index in zip(between[::2], map(int, between[1::2]), strict=False):
            if not whole.startswith(before, offset):
                raise _Lost(index)
            ends[index] = offset = offset + len(before)
        if whole[offset:] != between[-1]:
            raise _Lost(len(marked) - 1)
        return ends

    def _span(
        self,
        outline: list[Message],
        options: dict[str, Any],
        turn: int,
        whole: _Spelled,
        ends: dict[int, int],
    ) -> tuple[int, int]:
        """In bytes of `whole`."""

        def ending(count: int, after: int | None, opens: bool) -> _Spelled:
            request = json.dumps([outline[:count], options])
            if (found := self._ending(request, after, opens)) is None:
                raise _Lost(turn)
            return found

        anchor = max((i for i in ends if i < turn), default=None)
        if not turn:
            raise _Lost(turn)
        at = 0 if anchor is None else ends[anchor]
        opening, closed = ending(turn, anchor, True), ending(turn, anchor, False)
        # A generation prompt may go on with <think>, which the turn need not have.
        start = _matched(opening, whole.text, at)
        if start < len(opening.text) and start <= _matched(opening, closed.text, 0):
            raise _Lost(turn)
        start += at

        if _text_of(outline[turn]) is not None:
            if ends.get(turn, -1) < start:
                raise _Lost(turn)
            stop = self._closed(ending(turn + 1, turn, False), whole, ends[turn])
        else:
            limit = min((end for i, end in ends.items() if i > turn and end > start), default=None)
            stop = _after_calls(
                ending(turn + 1, anchor, False).text, whole.text[at:limit], start - at
            )
            stop = None if stop is None else at + stop
        if stop is None or stop <= start:
            raise _Lost(turn)
        return start, stop

    def _closed(self, closing: _Spelled, whole: _Spelled, at: int) -> int | None:
        """The end of what closes a turn, whose text ends at `at`."""
        length = _matched(closing, whole.text, at)
        matched = bisect.bisect_right(closing.ends, length)
        if length == len(closing.text) or any(map(self._is_special, closing.ids[:matched])):
            return at + length
        # Some templates close the last turn with one special token, and the others with another.
        after = bisect.bisect_right(whole.ends, at + length)
        is_closed = after < len(whole.ids) and self._is_special(whole.ids[after])
        return whole.ends[after] if is_closed else None

    def _render_ending(self, request: str, after: int | None, opens: bool) -> _Spelled | None:
        """What follows the marker of message `after`. None if there is no such marker."""
        messages, options = json.loads(request)
        ids = self._render(messages, options, opens)
        if not opens:
            ids = self._up_to_end_of_turn(ids)
            # Phi follows the last turn's end with a token that ends the whole text.
            before = self._up_to_end_of_turn(ids[:-1])
            has_two_ends = before and all(map(self._is_special, (before[-1], ids[-1])))
            if has_two_ends and self._render(messages, options, True)[: len(ids)] != ids:
                ids = before
        rendered, first = self._spelled(ids), 0
        if after is not None:
            marker = _MARKER.format(after).encode()
            if (first := rendered.text.rfind(marker)) < 0:
                return None
            first += len(marker)
        skipped = bisect.bisect_right(rendered.ends, first)
        ends = [end - first for end in rendered.ends[skipped:]]
        return _Spelled(ids[skipped:], rendered.text[first:], ends)

    def _up_to_end_of_turn(self, ids: list[int]) -> list[int]:
        """A line break after the special token that ends a turn is not generated."""
        if list(map(self._spell, ids[-2:])) == _HARMONY_OPENING:
            return ids[:-2]
        stop = len(ids)
        while stop and self._is_space(ids[stop - 1]):
            stop -= 1
        return ids[:stop] if stop and self._is_special(ids[stop - 1]) else ids

    def _spelled(self, ids: list[int]) -> _Spelled:
        pieces = list(map(self._spell, ids))
        return _Spelled(ids, b"".join(pieces), list(itertools.accumulate(map(len, pieces))))

    def _decode(self, token_id: int, skips_special: bool) -> str:
        """After a letter, since some tokenizers drop a text's first space."""
        before = self._tokenizer.encode("a", add_special_tokens=False)
        text = self._tokenizer.decode([*before, token_id], skip_special_tokens=skips_special)
        return str(text).removeprefix(self._tokenizer.decode(before))

    def _entry(self, token_id: int) -> bytes:
        [entry] = self._tokenizer.convert_ids_to_tokens([token_id])
        return entry if isinstance(entry, bytes) else str(entry).encode()


def _matched(expected: _Spelled, text: bytes, at: int) -> int:
    """How many bytes of `expected`, in whole tokens, `text` has at `at`."""
    if text.startswith(expected.text, at):
        return len(expected.text)
    return max((e for e in expected.ends if text.startswith(expected.text[:e], at)), default=0)


def _after_calls(ending: bytes, text: bytes, start: int) -> int | None:
    """Where a turn with no marker ends in `text`, given how it ends a conversation."""
    if text.startswith(ending):
        return len(ending)
    last = ending[-_CLOSING_BYTES:]
    return text.index(last, start) + len(last) if text.count(last, start) == 1 else None


def _text_of(message: Message) -> str | None:
    """Its last text, if that can take a marker. Tool calls would come after the marker."""
    content = message.get("content")
    if isinstance(content, list) and content:
        content = content[-1] if isinstance(content[-1], str) else content[-1].get("text")
    if not isinstance(content, str) or "tool_calls" in message:
        return None
    # Templates often treat an empty system message or reply in another way.
    return content if content.strip() or message["role"] in ("user", "tool") else None


def _with_marker(message: Message, index: int, keeps_text: bool) -> Message:
    """The marker goes before any last white space, which many templates trim."""
    if (text := _text_of(message)) is None:
        return message
    length = len(text.rstrip())
    if message["role"] == "user":  # Qwen3 knows a tool's result by this ending
        length = len(text[:length].removesuffix("</tool_response>"))
    marked = text[: length * keeps_text] + _MARKER.format(index) + text[length:]
    if not keeps_text:
        return {key: x for key, x in message.items() if key != "reasoning"} | {"content": marked}
    if isinstance(content := message["content"], str):
        return message | {"content": marked}
    last = marked if isinstance(content[-1], str) else content[-1] | {"text": marked}
    return message | {"content": [*content[:-1], last]}
