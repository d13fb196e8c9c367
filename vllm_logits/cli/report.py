"""A scored text as plain data, and as a table."""

import math
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vllm_logits.cli.terminal import printable
from vllm_logits.logits import Logits

# A token takes the first style whose probability it reaches.
_STYLES = ((0.5, "green"), (0.1, "cyan"), (0.01, "yellow"), (0.0, "bold red"))


def describe(logits: Logits, token_ids: list[int], tokenizer: Any) -> dict[str, Any]:
    """Row r rates token r + 1: the first token has no rating, and the last row rates the next."""
    arrays = logits.arrays()
    logsumexp = arrays["logsumexp"].double()
    logprobs = arrays["target_logits"] - logsumexp
    top_probabilities = (arrays["top_logits"] - logsumexp[:, None]).exp()

    def token(token_id: int) -> dict[str, Any]:
        return {"id": token_id, "text": _spell(token_id, tokenizer)}

    def outlook(row: int) -> dict[str, Any]:
        top = zip(
            arrays["top_ids"][row], arrays["top_logits"][row], top_probabilities[row], strict=True
        )
        return {
            "entropy": _number(arrays["entropy"][row]),
            "top": [
                token(int(id_)) | {"logit": _number(logit), "probability": _number(probability)}
                for id_, logit, probability in top
            ],
        }

    tokens = [token(token_ids[0]) | dict.fromkeys(("logit", "probability", "rank", "entropy"))]
    tokens[0]["top"] = []
    for row, token_id in enumerate(token_ids[1:]):
        rating = {
            "logit": _number(arrays["target_logits"][row]),
            "probability": _number(logprobs[row].exp()),
            "rank": int(arrays["target_ranks"][row]),
        }
        tokens.append(token(token_id) | rating | outlook(row))
    perplexity = _number((-logprobs[:-1].mean()).exp())
    return {"tokens": tokens, "next": outlook(-1), "perplexity": perplexity}


def show(scored: dict[str, Any]) -> None:
    numbers = [
        Column(h, justify="right", no_wrap=True) for h in ("logit", "prob", "rank", "entropy")
    ]
    rows = table(
        Column("token", overflow="fold"), *numbers, Column("best alternatives", overflow="fold")
    )
    for token in scored["tokens"]:
        probability = token["probability"]
        style = "" if probability is None else next(s for p, s in _STYLES if probability >= p)
        rows.add_row(Text(quote(token["text"]), style), *_cells(token, style))
    rows.add_row(Text("(next)", "dim"), *_cells(scored["next"], ""))
    console().print(rows)
    if scored["perplexity"] is not None:
        console().print(f"\n{len(scored['tokens'])} tokens, perplexity {scored['perplexity']:.2f}")


def console() -> Console:
    made = Console(highlight=False, markup=False)
    if not made.is_terminal:
        made.width = 10_000  # a line for each row, whatever reads them
    return made


def table(*columns: Column) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def _cells(token: dict[str, Any], style: str) -> list[Text]:
    def cell(key: str, form: str) -> str:
        return "" if token.get(key) is None else format(token[key], form)

    best = (f"{quote(t['text'])} {_percent(t['probability'])}" for t in token["top"])
    return [
        Text(cell("logit", ".2f")),
        Text(_percent(token.get("probability")), style),
        Text(cell("rank", ",")),
        Text(cell("entropy", ".2f")),
        Text("  ".join(best)),
    ]


def _percent(probability: float | None) -> str:
    if probability is None:
        return ""
    return f"{probability:.1%}" if probability >= 0.001 else f"{probability:.0e}"


def quote(text: str) -> str:
    return '"' + printable(text.replace("\\", "\\\\")).replace('"', '\\"') + '"'


def _spell(token_id: int, tokenizer: Any) -> str:
    """The token as it reads inside a text; its vocabulary entry if it is part of a character."""
    # Some tokenizers drop the leading space of the first token that they decode.
    before = tokenizer.encode("a", add_special_tokens=False)
    text = tokenizer.decode([*before, token_id], clean_up_tokenization_spaces=False)
    text = text.removeprefix(tokenizer.decode(before))
    if text and "\ufffd" not in text:
        return text
    return tokenizer.convert_ids_to_tokens(token_id) or f"<id {token_id}>"


def _number(value: torch.Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None
