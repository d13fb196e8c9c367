"""Formats the result of `score` as JSON data and as a table. Other commands share its style."""

import functools
import math
from typing import Any

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vllm_logits.display import SCALES, STYLES, percent
from vllm_logits.escaping import quote
from vllm_logits.logits import Logits
from vllm_logits.vocabulary import Vocabulary


def describe(logits: Logits, token_ids: list[int], tokenizer: Any) -> dict[str, Any]:
    """Returns what `score --json` prints. Row r predicts token r + 1, so token 0 has no row."""
    logsumexp = logits.logsumexp.double()
    probabilities = _numbers((logits.target_logits - logsumexp).exp())
    top_probabilities = _numbers((logits.top_logits - logsumexp[:, None]).exp())
    targets, ranks = _numbers(logits.target_logits), logits.target_ranks.tolist()
    top_ids, top_logits = logits.top_ids.tolist(), _numbers(logits.top_logits)
    entropies, vocabulary = _numbers(logits.entropy), Vocabulary(tokenizer)

    @functools.cache
    def token(token_id: int) -> dict[str, Any]:
        return {"id": token_id, "text": vocabulary.label(token_id)}

    def prediction(row: int) -> dict[str, Any]:
        top = zip(top_ids[row], top_logits[row], top_probabilities[row], strict=True)
        return {
            "entropy": entropies[row],
            "top": [token(id_) | {"logit": logit, "probability": p} for id_, logit, p in top],
        }

    tokens = [token(token_ids[0]) | dict.fromkeys(("logit", "probability", "rank", "entropy"))]
    tokens[0]["top"] = []
    for row, token_id in enumerate(token_ids[1:]):
        rating = {"logit": targets[row], "probability": probabilities[row], "rank": ranks[row]}
        tokens.append(token(token_id) | rating | prediction(row))
    return {"tokens": tokens, "next": prediction(-1), "perplexity": perplexity(logits)}


def perplexity(logits: Logits) -> float | None:
    """Returns the text's perplexity, or None if it is not finite or the text is one token."""
    value = (logits.logsumexp.double() - logits.target_logits)[:-1].mean().exp().item()
    return value if math.isfinite(value) else None


def show(scored: dict[str, Any]) -> None:
    first, last = (Column(name, overflow="fold") for name in ("token", "best alternatives"))
    numbers = ("logit", "prob", "rank", "entropy")
    rows = table(first, *(Column(name, justify="right", no_wrap=True) for name in numbers), last)
    for token in scored["tokens"]:
        style = style_of(token["probability"])
        rows.add_row(Text(quote(token["text"]), style), *_cells(token, style))
    rows.add_row(Text("(next)", "dim"), *_cells(scored["next"], ""))
    console().print(rows)
    if scored["perplexity"] is not None:
        console().print()
        show_summary(len(scored["tokens"]), scored["perplexity"])


def style_of(probability: float | None) -> str:
    if probability is None:
        return ""
    return STYLES[SCALES["logprob"].level(-math.log(probability) if probability else math.inf)]


def show_summary(num_tokens: int, perplexity: float | None) -> None:
    shown = "not finite" if perplexity is None else f"{perplexity:.2f}"
    console().print(f"{num_tokens} tokens, perplexity {shown}")


def console() -> Console:
    made = Console(highlight=False, markup=False)
    if not made.is_terminal:
        made.width = 10_000  # Rows are never wrapped for a pipe or a file.
    return made


def table(*columns: Column) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def _cells(token: dict[str, Any], style: str) -> list[Text]:
    def cell(key: str, form: str) -> str:
        return "" if token.get(key) is None else format(token[key], form)

    def share(each: dict[str, Any]) -> str:
        return "" if each.get("probability") is None else percent(each["probability"])

    best = (f"{quote(each['text'])} {share(each)}" for each in token["top"])
    return [
        Text(cell("logit", ".2f")),
        Text(share(token), style),
        Text(cell("rank", ",")),
        Text(cell("entropy", ".2f")),
        Text("  ".join(best)),
    ]


def _numbers(values: torch.Tensor) -> Any:
    """Returns a tensor as nested lists, with None for NaN and infinity, which JSON lacks."""
    array = values.double().numpy()
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
