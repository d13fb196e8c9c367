"""Learns what a chat template writes to open and to end a turn of the assistant.

Each fact comes from rendering a chat of two or three messages, whose texts are markers. So it
costs the same however long the real chat is, and it is learnt only once.
"""

import functools
import itertools
import re
from typing import NamedTuple

from vllm_logits.tokens.inputs import Message, Options
from vllm_logits.tokens.markers import MARKER, MARKERS, REASONING_TAG, Marking
from vllm_logits.tokens.rendering import Template

# A tag such as <think> is one piece, even where the tokenizer has no single token for it.
_PIECE = re.compile(rb"<[^<>]*>|\[[^\[\]]*\]|\s|.[^\s<\[]*")
_CALL_ID = "call00000"


class Piece(NamedTuple):
    """A word, a tag or a space that a template wrote. A special token has its id."""

    text: bytes
    special_id: int | None = None


class Opening(NamedTuple):
    """What comes before a turn.

    Attributes:
        cue: Always stands there: the end of the message before, and the generation prompt's start.
        rest: The rest of the generation prompt, up to any reasoning.
        reasoning: What the generation prompt ends with, such as "<think>\\n". A turn may lack it.
        header: The generation prompt, without the end of the message before or the reasoning.
    """

    cue: bytes
    rest: bytes
    reasoning: bytes
    header: bytes


class Ending(NamedTuple):
    """What a turn ends with.

    Attributes:
        inner: Ends a turn that other messages follow.
        last: Ends the chat's last turn. It is None if the template just stops there.
    """

    inner: Piece
    last: Piece | None


class Boundaries:
    """The openings and endings of turns under one template, with one set of options."""

    def __init__(self, template: Template, options: Options) -> None:
        self._template, self._options = template, options
        self.opening = functools.cache(self._opening)
        self.ending = functools.cache(self._ending)

    def _opening(self, previous_role: str) -> Opening:
        before = {"tool": ["user", "call", "tool"], "assistant": ["user", "assistant"]}
        roles = before.get(previous_role, [previous_role])
        opened, closed = (self._after(roles, len(roles) - 1, opens) for opens in (True, False))
        whole = _joined(opened)
        if reasoning := re.search(REASONING_TAG.pattern.encode(), whole):
            ends = itertools.accumulate(len(piece.text) for piece in opened)
            opened = opened[: sum(end <= reasoning.start() for end in ends)]
        shared = len(_shared(opened, closed))
        # What closes a tool's result may begin with its id, which the real chat does not share.
        first = max((i for i in range(shared) if opened[i].special_id is not None), default=0)
        stop = next((i + 1 for i in range(shared, len(opened)) if opened[i].text.strip()), shared)
        cue, rest, header = map(_joined, (opened[first:stop], opened[stop:], opened[shared:]))
        return Opening(cue, rest, whole[len(_joined(opened)) :], header)

    def _ending(self, has_calls: bool) -> Ending:
        """Compares what follows a turn that ends the chat with what follows one that does not."""
        turn, following = ("call", "tool") if has_calls else ("assistant", "user")
        last, inner = self._after(["user", turn], 1), self._after(["user", turn, following], 1)
        shared = _shared(last, inner)
        last, inner = last[len(shared) :], inner[len(shared) :]
        choose = self._closer_of_calls if has_calls else self._closer_of_text
        if closer := choose(_special(shared), last):
            return Ending(closer, closer)
        # gpt-oss ends its last turn with another token than the earlier ones. GLM closes no turn,
        # and its model ends one by generating the token that opens the next.
        if _special(inner):
            return Ending(_special(inner)[0], next(iter(_special(last)), None))
        # The template is plain text. After a call, the first piece closes the stub's arguments.
        closing = _joined(shared[1:] if has_calls else shared)
        return Ending(Piece(closing.lstrip() or closing), None)

    def _closer_of_text(self, candidates: list[Piece], rest_of_chat: list[Piece]) -> Piece | None:
        """Chooses among the special tokens that follow every turn."""
        # A template that always opens a new turn ends with a role's name, after a token of its own.
        if len(candidates) > 1 and any(piece.text.isalpha() for piece in rest_of_chat):
            candidates = candidates[:-1]
        return self._first_stop(candidates) or next(reversed(candidates), None)

    def _closer_of_calls(self, candidates: list[Piece], rest_of_chat: list[Piece]) -> Piece | None:
        """The special token that closes a tool call need not be the one that ends the turn."""
        of_text = self.ending(False)
        known = self._first_stop(candidates) or next((x for x in candidates if x in of_text), None)
        if known or of_text.last is None or _special(rest_of_chat):
            return known
        return next(reversed(candidates), None)

    def _first_stop(self, pieces: list[Piece]) -> Piece | None:
        return next((x for x in pieces if x.special_id in self._template.renderer.stop_ids), None)

    def _after(self, roles: list[str], index: int, opens_turn: bool = False) -> list[Piece]:
        """Returns what the template writes between message `index` and the next marker."""
        marking = Marking()
        messages = [_stub(role, number, marking) for number, role in enumerate(roles)]
        rendering = self._template.rendering(messages, self._options, opens_turn)
        own = (n for n, part in enumerate(marking.parts) if part.message == index)
        markers = [MARKER.format(n).encode() for n in own]
        ends = [rendering.text.find(x) + len(x) for x in markers if x in rendering.text]
        if not ends:
            raise LookupError(f"the template leaves out a message of the {roles[index]}")
        following = MARKERS.search(rendering.text, start := max(ends))
        stop = following.start() if following else len(rendering.text)

        pieces, vocabulary = [], self._template.vocabulary
        for i in range(rendering.token_at(start), rendering.token_at(stop)):
            if vocabulary.is_special(token_id := rendering.ids[i]):
                token = vocabulary.bytes_of(token_id)
                pieces += _words(rendering.text[start : rendering.ends[i] - len(token)])
                pieces.append(Piece(token, token_id))
                start = rendering.ends[i]
        return pieces + _words(rendering.text[start:stop])


def _stub(role: str, index: int, marking: Marking) -> Message:
    if role == "call":
        return {"role": "assistant", "tool_calls": [marking.stub_call(index, _CALL_ID)]}
    message = {"role": role, "content": marking.add(index, "text")}
    return message | ({"tool_call_id": _CALL_ID} if role == "tool" else {})


def _words(text: bytes) -> list[Piece]:
    return [Piece(word) for word in _PIECE.findall(text)]


def _special(pieces: list[Piece]) -> list[Piece]:
    return [piece for piece in pieces if piece.special_id is not None]


def _shared(first: list[Piece], second: list[Piece]) -> list[Piece]:
    pairs = zip(first, second, strict=False)
    return [piece for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _joined(pieces: list[Piece]) -> bytes:
    return b"".join(piece.text for piece in pieces)
