"""Shows rows as coloured text, in a notebook or a terminal. This is `Logits.show`."""

import bisect
import codecs
import html
import io
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from vllm_logits.checks import refuse
from vllm_logits.escaping import printable, quote
from vllm_logits.vocabulary import Vocabulary

# A token is at one of four levels, from expected to surprising. A page gets a translucent
# background behind its own text colour, which is readable whether the page is light or dark.
STYLES = ("green", "cyan", "yellow", "bold red")
_OPACITIES = (0.0, 0.16, 0.36, 0.62)
_NUM_ALTERNATIVES = 5


class Token(NamedTuple):
    """A token to show. It has scores only if a row predicts it, and no id after a text's end."""

    id: int | None
    position: int = 0
    logprob: float | None = None
    entropy: float | None = None
    rank: int | None = None
    best: Iterable[tuple[int, float]] = ()  # These are ids with their log-probabilities.


class Scale(NamedTuple):
    """Colours a token by `measure`. A value above n of the `limits` is at level n."""

    title: str
    measure: Callable[[list[Any]], float]  # It takes the tokens that make up one character.
    limits: tuple[float, float, float]
    labels: tuple[str, str, str, str]

    def level(self, value: float) -> int:
        return len(self.limits) if math.isnan(value) else bisect.bisect_left(self.limits, value)


SCALES = {
    "logprob": Scale(
        "probability",
        lambda tokens: -sum(token.logprob for token in tokens),
        (-math.log(0.5), -math.log(0.1), -math.log(0.01)),
        ("50% or more", "10% or more", "1% or more", "less"),
    ),
    "entropy": Scale(
        "entropy",
        lambda tokens: max(token.entropy for token in tokens),
        (1, 2.5, 4),
        ("up to 1 nat", "up to 2.5", "up to 4", "more"),
    ),
    "rank": Scale(
        "rank",
        lambda tokens: max(token.rank for token in tokens),
        (1, 5, 50),
        ("first", "top 5", "top 50", "lower"),
    ),
}
_GAP = Token(None, -1)


class Piece(NamedTuple):
    """Whole characters, and the tokens that spell them. It has a level if those have scores."""

    text: str
    tokens: list[Token]
    level: int | None = None


class ColouredText:
    """A notebook shows this as HTML, with details on hover. Its `str` is for a terminal."""

    def __init__(self, tokens: Iterable[Token], tokenizer: Any, by: str) -> None:
        if not isinstance(by, str) or by not in SCALES:
            refuse("by", f"one of {', '.join(SCALES)}", by)
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            refuse("tokenizer", "the model's tokenizer, such as llm.get_tokenizer()", tokenizer)
        self._vocabulary, self._scale = Vocabulary(tokenizer), SCALES[by]
        self._pieces = list(self._group(tokens))

    def _repr_html_(self) -> str:
        def span(text: str, level: int | None, title: str = "") -> str:
            look = "opacity:.6"
            if level is not None:
                look = f"background:rgba(255,106,0,{_OPACITIES[level]});border-radius:3px"
            hover = f' title="{html.escape(title)}"' * bool(title)
            return f'<span style="{look}"{hover}>{html.escape(text)}</span>'

        text = "".join(span(x.text, x.level, self._details(x.tokens)) for x in self._pieces)
        key = " ".join(span(f" {x} ", level) for level, x in enumerate(self._scale.labels))
        # These classes keep a notebook from reading text between dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap;'
            'overflow-wrap:anywhere;font-family:monospace;line-height:1.7">'
            f'<div>{text}</div><div style="font-size:smaller;margin-top:.5em">'
            f"{self._scale.title}: {key}</div></div>"
        )

    def __rich__(self) -> Any:
        from rich.text import Text  # The import is lazy, so that `Logits` needs only torch.

        pieces = ((x.text, "dim" if x.level is None else STYLES[x.level]) for x in self._pieces)
        key = Text(", ").join(map(Text, self._scale.labels, STYLES))
        return Text.assemble(*pieces, f"\n\n{self._scale.title}: ", key)

    def __repr__(self) -> str:
        from rich.console import Console

        options: dict[str, Any] = {"force_terminal": True, "force_jupyter": False}
        console = Console(file=(file := io.StringIO()), color_system="standard", **options)
        console.print(self, soft_wrap=True, end="")
        return file.getvalue()

    def _group(self, tokens: Iterable[Token]) -> Iterator[Piece]:
        """Joins the tokens that share a character. A byte that is part of none is escaped."""
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        text, group = "", list[Token]()

        def finish() -> Iterator[Piece]:
            nonlocal text, group
            if group:
                scored = [token for token in group if token.logprob is not None]
                level = self._scale.level(self._scale.measure(scored)) if scored else None
                yield Piece(_visible(text + decoder.decode(b"", final=True)), group, level)
            text, group = "", []

        for token in tokens:
            if token.id is None:
                yield from finish()
                yield Piece(" … " if token is _GAP else " (next)", [token])
                continue
            spelled = self._vocabulary.bytes_of(token.id)
            text += decoder.decode(spelled or f"<id {token.id}>".encode())
            group.append(token)
            if not decoder.getstate()[0]:
                yield from finish()
        yield from finish()

    def _details(self, tokens: list[Token]) -> str:
        def name(token_id: int) -> str:
            return quote(self._vocabulary.label(token_id))

        lines = []
        for token in (token for token in tokens if token.entropy is not None):
            facts = f"position {token.position}, entropy {token.entropy:.2f}"
            if token.id is not None and token.logprob is not None:
                probability = percent(math.exp(token.logprob))
                facts = f"{name(token.id)} {probability}, rank {token.rank:,}, {facts}"
            lines.append(facts)
            lines += [f"    {name(i)} {percent(math.exp(logprob))}" for i, logprob in token.best]
        return "\n".join(lines)


def predicted_tokens(rows: Any) -> list[Token]:
    """Returns the target of each row of a `Logits`, with its scores and the best alternatives."""
    if rows.logsumexp is None or rows.target_ids is None:
        raise ValueError(f"{rows!r} has no statistics to show. Get them with Head.view.")
    ids = [None if token_id < 0 else token_id for token_id in rows.target_ids.tolist()]
    scores = (rows.positions, rows.target_logprobs, rows.entropy, rows.target_ranks)
    columns = [ids, *(array.tolist() for array in scores)]
    top_ids, logprobs = rows.top_ids, rows.top_logprobs
    if top_ids is None and rows.dense is not None:
        logits, top_ids = rows.dense.topk(min(_NUM_ALTERNATIVES, rows.vocab_size))
        logprobs = logits.float() / rows.temperature - rows.logsumexp[:, None]
    if top_ids is not None:
        pairs = zip(*(x[:, :_NUM_ALTERNATIVES].tolist() for x in (top_ids, logprobs)), strict=True)
        columns.append([list(zip(*pair, strict=True)) for pair in pairs])
    return list(map(Token, *columns))


def with_gaps(tokens: list[Token]) -> Iterator[Token]:
    """Marks each place where a token does not follow the one before it."""
    for index, token in enumerate(tokens):
        if index and token.position != tokens[index - 1].position + 1:
            yield _GAP
        yield token


def percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.001 else f"{probability:.0e}"


def _visible(text: str) -> str:
    """Escapes control characters. Line breaks stay, as do the joiners of emoji and of scripts."""
    kept = {"\n": "↵\n", "\u200c": "\u200c", "\u200d": "\u200d"}
    return "".join(kept.get(character) or printable(character) for character in text)
