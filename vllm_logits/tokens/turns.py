"""Finds the assistant's turns among a chat's tokens, under any chat template.

The chat is rendered once more, with markers around all that the assistant wrote. A turn begins
after the last generation prompt before its first marker, and ends with the first end of a turn
after its last marker. So the work grows in step with the chat's length, if the template's own does.
"""

import functools
import reprlib
from collections import defaultdict

import msgspec

from vllm_logits.tokens.boundaries import Boundaries
from vllm_logits.tokens.inputs import Message, Options, TokenError
from vllm_logits.tokens.markers import Marking, Part, after_space, locate, stub_tool
from vllm_logits.tokens.rendering import Rendering, Template

Span = tuple[int, int]


class TurnFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._boundaries = functools.lru_cache(maxsize=32)(self._learn)

    def find(
        self,
        messages: list[Message],
        options: Options,
        rendering: Rendering,
        turns: list[int],
        look_empty: set[int],
    ) -> tuple[list[int], list[Span]]:
        """Returns the chat's ids, and the first token and the stop of each span of these turns.

        The ids gain the token at which the model would stop, if the last turn lacks it. The
        messages that `look_empty` are those of which the template keeps nothing.
        """
        marking, turn = Marking(), turns[0]
        marked = [marking.around_texts(x, i, i in look_empty) for i, x in enumerate(messages)]
        # Boundaries may depend on whether there are tools, but not on which.
        shape = options.replace(tools=[stub_tool("search")] if options.tools else [], documents=[])
        try:
            if (offsets := locate(self._template.text(marked, options), rendering.text)) is None:
                raise LookupError("the template treats a text differently by what it holds")
            places = [(offset, marking.parts[number]) for number, offset in offsets.items()]
            boundaries = self._boundaries(msgspec.json.encode(shape))
            roles = [
                None if i in look_empty and x["role"] != "assistant" else x["role"]
                for i, x in enumerate(messages)
            ]
            search, spans = _Search(roles, rendering.text, places, boundaries), list[Span]()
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
        # A token that spans a boundary is the assistant's.
        found = [(rendering.token_at(a), rendering.token_at(b - 1) + 1) for a, b in spans]
        if turn == len(messages) - 1:
            inner, last = boundaries.ending(search.has_calls(turn))
            if last is None and inner.special_id in self._template.renderer.stop_ids:
                ids = [*rendering.ids, inner.special_id]
                return ids, [*found[:-1], (found[-1][0], len(ids))]
        return rendering.ids, found

    def _learn(self, options: bytes) -> Boundaries:
        return Boundaries(self._template, msgspec.json.decode(options, type=Options))


class _Search:
    """Looks for turns in one rendered chat. All offsets count its bytes.

    `roles` has None for a message that the template leaves out. `places` has each marker's offset
    and part, in order. A failure is a LookupError with the cause.
    """

    def __init__(
        self,
        roles: list[str | None],
        text: bytes,
        places: list[tuple[int, Part]],
        boundaries: Boundaries,
    ) -> None:
        self._roles, self._text, self._places = roles, text, places
        self._boundaries = boundaries
        self._indexes: dict[int, list[int]] = defaultdict(list)  # of each message's places
        for index, (_, part) in enumerate(places):
            self._indexes[part.message].append(index)

    def has_calls(self, turn: int) -> bool:
        return any(self._places[index][1].kind == "call" for index in self._indexes[turn])

    def spans(self, turn: int) -> list[Span]:
        if not (own := [self._places[index] for index in self._indexes[turn]]):
            raise LookupError("the template leaves it out")
        start, (last, _) = self._start(turn, own[0][0]), own[-1]
        if not self.has_calls(turn):
            return [(start, self._end(turn, last, has_calls=False))]
        last_call = max(offset for offset, part in own if part.kind in ("call", "arguments"))
        # Gemma 4 writes a turn's text after its tools' results, which are not the assistant's.
        if last > last_call and turn < len(self._roles) - 1:
            closer = self._boundaries.ending(True).inner.text
            first_after = min(offset for offset, _ in own if offset > last_call)
            if (found := self._text.find(closer, last_call, first_after)) >= 0:
                text = first_after, self._end(turn, last, has_calls=False)
                return [(start, found + len(closer)), text]
        return [(start, self._end(turn, last, has_calls=True))]

    def _start(self, turn: int, first_marker: int) -> int:
        before = self._indexes[turn][0] - 1
        floor, part = self._places[before] if before >= 0 else (0, None)
        earlier = (self._roles[i] for i in reversed(range(turn)))
        opening = self._boundaries.opening(next(filter(None, earlier), "user"))

        def after(expected: bytes, at: int) -> int:
            return at + len(expected) * self._text.startswith(expected, at, first_marker)

        if (found := self._text.rfind(opening.cue, floor, first_marker)) >= 0:
            start = found + len(opening.cue)
            if not self._text.startswith(opening.rest.rstrip(), start):
                raise LookupError("the generation prompt does not stand before it")
            start = max(after(opening.rest, start), after(opening.rest.rstrip(), start))
        elif part is not None and self._goes_on(part.message, turn):
            closer = self._boundaries.ending(False).inner.text
            found = self._text.rfind(closer, floor, first_marker)
            start = floor if found < 0 else after_space(self._text, found + len(closer))
        else:
            raise LookupError("the generation prompt does not stand before it")
        if not opening.header:  # The finished turn may still have one.
            start = after(self._boundaries.opening("user").header, start)
        reasoned = after(opening.reasoning, start)
        if reasoned > start and opening.reasoning[-1:].isspace():
            # After "<think>\n", the second line break of an empty block is still the template's.
            padded = after_space(self._text, reasoned)
            return padded if padded < first_marker else reasoned
        return reasoned

    def _end(self, turn: int, last_marker: int, has_calls: bool) -> int:
        inner, last = self._boundaries.ending(has_calls)
        closer = last if turn == len(self._roles) - 1 else inner
        if closer is None:
            return len(self._text)
        following = self._indexes[turn][-1] + 1
        ceiling, part = self._places[following] if following < len(self._places) else (None, None)
        found = self._text.find(closer.text, last_marker, ceiling)
        if found >= 0 and (closer.text or not has_calls):
            return found + len(closer.text)
        if part is not None and not has_calls and self._goes_on(turn, part.message):
            return last_marker
        raise LookupError("nothing ends it")

    def _goes_on(self, earlier: int, later: int) -> bool:
        """Whether a template may write these two messages as one turn, as Gemma 4's does."""
        roles = self._roles[earlier : later + 1]
        are_both_own = len(roles) > 1 and roles[0] == roles[-1] == "assistant"
        return are_both_own and set(roles[1:-1]) <= {"tool", None}
