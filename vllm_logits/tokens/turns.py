r"""Finds the assistant's turns among a chat's tokens, under any chat template.

The chat is rendered a second time, with markers around all that the assistant wrote, and `locate`
gives each marker's offset in the real rendering. Below, [n] stands for marker n:

    <|im_start|>user\n[0]Hi<|im_end|>\n<|im_start|>assistant\n[1]Hello[2]<|im_end|>\n

A turn starts after the last generation prompt between the previous marker, [0], and its own first
one, [1]. It ends with the first end-of-turn token after its last marker, [2]. So the assistant's
text is never searched, and the work is linear in the chat's length if the template's own is.
"""

import functools
import reprlib
from collections import defaultdict
from dataclasses import dataclass

import msgspec

from vllm_logits.tokens.boundaries import Boundaries
from vllm_logits.tokens.inputs import Message, Options, TokenError
from vllm_logits.tokens.markers import Marking, Site, after_space, locate, stub_tool
from vllm_logits.tokens.rendering import Rendering, Template

Span = tuple[int, int]  # A span is a half-open range, [first, stop).


class TurnFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._boundaries = functools.lru_cache(maxsize=32)(
            lambda options: Boundaries(template, msgspec.json.decode(options, type=Options))
        )

    def find(
        self,
        messages: list[Message],
        options: Options,
        rendering: Rendering,
        turns: list[int],
        dropped: set[int],
    ) -> tuple[list[int], list[Span]]:
        """Returns the chat's ids, and the spans of tokens that the messages in `turns` occupy.

        The ids gain the model's stop token if the template leaves the last turn without one.
        `dropped` holds the indexes of the messages of which the template keeps nothing.
        """
        marking, turn = Marking(), turns[0]
        marked = [marking.mark(x, i, i in dropped) for i, x in enumerate(messages)]
        # Boundaries may depend on whether there are tools, but not on which, so chats share them.
        shape = options.replace(tools=[stub_tool("search")] if options.tools else [], documents=[])
        boundaries = self._boundaries(msgspec.json.encode(shape))
        roles = [
            None if i in dropped and x["role"] != "assistant" else x["role"]
            for i, x in enumerate(messages)
        ]
        try:
            offsets = locate(self._template.text(marked, options), rendering.text)
            markers = [(offset, marking.sites[number]) for number, offset in offsets.items()]
            search, spans = _TurnSearch(roles, rendering.text, markers, boundaries), list[Span]()
            for turn in turns:
                own = search.spans(turn)
                if spans and own[0][0] < spans[-1][1]:
                    raise LookupError("the template changes the order of the turns")
                spans += own
        except (LookupError, TokenError) as error:
            raise TokenError(
                f"The assistant's message {reprlib.repr(messages[turn].get('content'))} cannot be "
                f"found in what the chat template makes of it: {str(error).rstrip('.')}. Use "
                "another template, with --chat-template FILE, or give token ids."
            ) from None
        # The spans count bytes so far. A token that crosses a span's edge belongs to the span.
        found = [(rendering.token_at(a), rendering.token_at(b - 1) + 1) for a, b in spans]
        if turn == len(messages) - 1:
            inner, last = boundaries.end(search.has_calls(turn))
            if last is None and inner.special_id in self._template.renderer.stop_ids:
                ids = [*rendering.ids, inner.special_id]
                return ids, [*found[:-1], (found[-1][0], len(ids))]
        return rendering.ids, found


@dataclass
class _TurnSearch:
    """Finds turns in one rendered chat, as byte offsets. A failure raises a LookupError."""

    roles: list[str | None]  # A message that the template drops has None as its role.
    text: bytes
    markers: list[tuple[int, Site]]  # Each marker has its offset in `text`, in ascending order.
    boundaries: Boundaries

    def __post_init__(self) -> None:
        self._indexes = defaultdict[int, list[int]](list)  # Maps a message to its `markers`.
        for index, (_, site) in enumerate(self.markers):
            self._indexes[site.message].append(index)

    def has_calls(self, turn: int) -> bool:
        return any(self.markers[index][1].kind == "tool calls" for index in self._indexes[turn])

    def spans(self, turn: int) -> list[Span]:
        """Returns the turn's span, or two spans if tool results interrupt the turn."""
        if not (own := [self.markers[index] for index in self._indexes[turn]]):
            raise LookupError("the template leaves it out")
        start, (last, _), has_calls = self._start(turn, own[0][0]), own[-1], self.has_calls(turn)
        last_call = max((at for at, x in own if x.kind in ("tool calls", "arguments")), default=0)
        # Gemma 4 writes a turn's calls, then the tools' results, and only then the turn's text.
        if has_calls and last > last_call and turn < len(self.roles) - 1:
            closer = self.boundaries.end(True).inner.text
            text_start = min(offset for offset, _ in own if offset > last_call)
            if (found := self.text.find(closer, last_call, text_start)) >= 0:
                return [(start, found + len(closer)), (text_start, self._end(turn, last, False))]
        return [(start, self._end(turn, last, has_calls))]

    def _start(self, turn: int, first_marker: int) -> int:
        """Searches backwards from the turn's first marker, as far as the marker before it."""
        before = self._indexes[turn][0] - 1
        floor, previous = self.markers[before] if before >= 0 else (0, None)
        earlier_roles = (self.roles[i] for i in reversed(range(turn)))
        prompt = self.boundaries.start(next(filter(None, earlier_roles), "user"))

        def skip(expected: bytes, at: int) -> int:
            """Returns the offset after `expected` if that comes next, and `at` otherwise."""
            return at + len(expected) * self.text.startswith(expected, at, first_marker)

        found = self.text.rfind(prompt.anchor, floor, first_marker)
        start = found + len(prompt.anchor)
        if found >= 0 and self.text.startswith(prompt.rest.rstrip(), start):
            start = max(skip(prompt.rest, start), skip(prompt.rest.rstrip(), start))
        elif found < 0 and previous is not None and self._may_merge(previous.message, turn):
            # The turn has no header of its own, and starts where the previous one ends.
            closer = self.boundaries.end(False).inner.text
            found = self.text.rfind(closer, floor, first_marker)
            start = floor if found < 0 else after_space(self.text, found + len(closer))
        else:
            raise LookupError("the generation prompt does not stand before it")
        if not prompt.header:  # A finished turn may have a header that generation lacks here.
            start = skip(self.boundaries.start("user").header, start)
        after_tag = skip(prompt.reasoning, start)
        if after_tag > start and prompt.reasoning[-1:].isspace():
            # In an empty block, "<think>\n\n</think>", the second line break is the template's too.
            padded = after_space(self.text, after_tag)
            return padded if padded < first_marker else after_tag
        return after_tag

    def _end(self, turn: int, last_marker: int, has_calls: bool) -> int:
        """Searches forwards from the turn's last marker, as far as the marker after it."""
        inner, last = self.boundaries.end(has_calls)
        closer = last if turn == len(self.roles) - 1 else inner
        if closer is None:
            return len(self.text)
        after = self._indexes[turn][-1] + 1
        ceiling, following = self.markers[after] if after < len(self.markers) else (None, None)
        found = self.text.find(closer.text, last_marker, ceiling)
        # An empty closer ends a text at its last marker. A call goes on past its last marker.
        if found >= 0 and (closer.text or not has_calls):
            return found + len(closer.text)
        if following is not None and not has_calls and self._may_merge(turn, following.message):
            return last_marker
        raise LookupError("nothing ends it")

    def _may_merge(self, earlier: int, later: int) -> bool:
        """Returns whether a template may write the two messages as one turn, as Gemma 4's does."""
        roles = self.roles[earlier : later + 1]
        are_assistants = len(roles) > 1 and roles[0] == roles[-1] == "assistant"
        return are_assistants and set(roles[1:-1]) <= {"tool", None}
