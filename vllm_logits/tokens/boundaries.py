"""Learns what a chat template writes to start and to end a turn of the assistant.

It renders pairs of tiny chats whose texts are markers, and compares what follows a marker in each.
That costs the same however long the real chat is, and is done once for each set of options.
"""

import functools
import itertools
import re
from typing import NamedTuple

from vllm_logits.tokens.inputs import Message, Options
from vllm_logits.tokens.markers import MARKER, MARKERS, REASONING_TAG, Marking
from vllm_logits.tokens.rendering import Template

# A tag such as <think> is one fragment, even where the tokenizer has no single token for it.
_FRAGMENT = re.compile(rb"<[^<>]*>|\[[^\[\]]*\]|\s|.[^\s<\[]*")
_CALL_ID = "call00000"


class Fragment(NamedTuple):
    """A word, a tag or a space that a template wrote, or else a special token with its id."""

    text: bytes
    special_id: int | None = None


class TurnStart(NamedTuple):
    r"""What a template writes before an assistant turn, in the order `anchor + rest + reasoning`.

    Attributes:
        anchor: The text to search for. It ends the previous message and begins the generation
            prompt, as "<|im_end|>\n<|im_start|>" does.
        rest: The rest of the generation prompt before any reasoning tag, such as "assistant\n".
        reasoning: The generation prompt from such a tag on, "<think>\n". A real turn may lack it.
        header: The generation prompt without `reasoning`, such as "<|im_start|>assistant\n".
    """

    anchor: bytes
    rest: bytes
    reasoning: bytes
    header: bytes


class TurnEnd(NamedTuple):
    """The fragment that ends an assistant turn, such as <|im_end|>."""

    inner: Fragment  # This ends a turn that other messages follow.
    last: Fragment | None  # This ends the chat's last turn. None means that nothing does.


class Boundaries:
    """Caches the `start` and the `end` of turns under one template, with one set of options."""

    def __init__(self, template: Template, options: Options) -> None:
        self._template, self._options = template, options
        self.start, self.end = functools.cache(self._start), functools.cache(self._end)

    def _start(self, previous_role: str) -> TurnStart:
        """Compares what follows a message of this role with and without the generation prompt."""
        # A template may reject a chat that begins with a tool result or with the assistant.
        chats = {"tool": ["user", "call", "tool"], "assistant": ["user", "assistant"]}
        roles = chats.get(previous_role, [previous_role])
        opened, closed = (self._after(roles, len(roles) - 1, prompt) for prompt in (True, False))
        whole = _joined(opened)
        if reasoning := re.search(REASONING_TAG.pattern.encode(), whole):
            ends = itertools.accumulate(len(fragment.text) for fragment in opened)
            opened = opened[: sum(end <= reasoning.start() for end in ends)]
        # `opened[:shared]` ends the previous message, and the rest is the generation prompt. The
        # anchor runs from the last special token of the former through the first visible fragment
        # of the latter. Earlier text may hold a tool call's id, which differs in the real chat.
        shared = len(_common_prefix(opened, closed))
        first = max((i for i in range(shared) if opened[i].special_id is not None), default=0)
        stop = next((i + 1 for i in range(shared, len(opened)) if opened[i].text.strip()), shared)
        anchor, rest, header = map(_joined, (opened[first:stop], opened[stop:], opened[shared:]))
        return TurnStart(anchor, rest, whole[len(_joined(opened)) :], header)

    def _end(self, has_calls: bool) -> TurnEnd:
        """Compares what follows a turn at the end of a chat with what follows one inside a chat."""
        turn, following = ("call", "tool") if has_calls else ("assistant", "user")
        last, inner = self._after(["user", turn], 1), self._after(["user", turn, following], 1)
        shared = _common_prefix(last, inner)
        last, inner = last[len(shared) :], inner[len(shared) :]
        if closer := self._choose_closer(_special(shared), last, has_calls):
            return TurnEnd(closer, closer)
        # No special token ends both turns. gpt-oss has a separate one for the last turn. GLM closes
        # no turn, and its model ends one by generating the token that opens the next.
        if _special(inner):
            return TurnEnd(_special(inner)[0], next(iter(_special(last)), None))
        # The template is plain text. After a call, the first fragment only closes the arguments.
        closing = _joined(shared[1:] if has_calls else shared)
        return TurnEnd(Fragment(closing.lstrip() or closing), None)

    def _choose_closer(
        self, candidates: list[Fragment], tail: list[Fragment], has_calls: bool
    ) -> Fragment | None:
        """Chooses a turn's end among the special tokens that follow both last and inner turns.

        `tail` is the text that follows only the last turn. A stop token of the model is preferred.
        """
        if not has_calls and len(candidates) > 1 and any(x.text.isalpha() for x in tail):
            # A word in the tail is a role's name, so this template always opens another turn. The
            # last candidate is the token that opens it.
            candidates = candidates[:-1]
        stops = [x for x in candidates if x.special_id in self._template.renderer.stop_ids]
        if has_calls:
            # A candidate may close only the call, so one that also ends a text turn comes next.
            # No other counts if text turns are left open, or if the tail has a special token.
            of_text = self.end(False)
            stops += [x for x in candidates if x in of_text]
            if of_text.last is None or _special(tail):
                candidates = []
        return next(iter(stops + candidates[-1:]), None)

    def _after(self, roles: list[str], index: int, add_prompt: bool = False) -> list[Fragment]:
        """Renders stub messages, and returns what lies between message `index` and the next one."""
        marking, options = Marking(), self._options.replace(add_generation_prompt=add_prompt)
        messages = [_stub(role, number, marking) for number, role in enumerate(roles)]
        rendering = self._template.render(messages, options)
        own = (n for n, site in enumerate(marking.sites) if site.message == index)
        markers = [MARKER.format(n).encode() for n in own]
        ends = [rendering.text.find(x) + len(x) for x in markers if x in rendering.text]
        if not ends:
            raise LookupError(f"the template leaves out a message of the {roles[index]}")
        following = MARKERS.search(rendering.text, start := max(ends))
        stop = following.start() if following else len(rendering.text)

        fragments, vocabulary = [], self._template.vocabulary
        for i in range(rendering.token_at(start), rendering.token_at(stop)):
            if vocabulary.is_special(token_id := rendering.ids[i]):
                token = vocabulary.bytes_of(token_id)
                fragments += _split(rendering.text[start : rendering.ends[i] - len(token)])
                fragments.append(Fragment(token, token_id))
                start = rendering.ends[i]
        return fragments + _split(rendering.text[start:stop])


def _stub(role: str, index: int, marking: Marking) -> Message:
    """Returns a message that holds only markers. The role "call" is an assistant's tool call."""
    if role == "call":
        return {"role": "assistant", "tool_calls": [marking.stub_call(index, _CALL_ID)]}
    message = {"role": role, "content": marking.add(index, "text")}
    return message | ({"tool_call_id": _CALL_ID} if role == "tool" else {})


def _split(text: bytes) -> list[Fragment]:
    return [Fragment(word) for word in _FRAGMENT.findall(text)]


def _special(fragments: list[Fragment]) -> list[Fragment]:
    return [x for x in fragments if x.special_id is not None]


def _common_prefix(first: list[Fragment], second: list[Fragment]) -> list[Fragment]:
    pairs = zip(first, second, strict=False)
    return [x for x, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _joined(fragments: list[Fragment]) -> bytes:
    return b"".join(x.text for x in fragments)
