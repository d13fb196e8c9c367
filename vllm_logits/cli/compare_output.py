"""Formats a comparison of two stores as a table, as JSON, and as a plot."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from rich.table import Column
from rich.text import Text

from vllm_logits import files
from vllm_logits.cli import report
from vllm_logits.escaping import printable, quote
from vllm_logits.store import Record, manifest
from vllm_logits.store.compare import Comparison, Differences

_MIN_KL = 1e-9  # The plot's log axis has no 0, and a smaller KL is only rounding error.
_MAX_NAME_CHARS = 80


def as_json(facts: dict[str, Any]) -> str:
    return json.dumps({"format_version": 1} | _strict(facts), indent=2)


def write_positions(file: TextIO, record: Record, found: Differences) -> None:
    """Writes a line of JSON for each position in `found`."""
    names = [name for name in found._fields if not name.startswith("nan_")]
    for values in zip(*_strict([getattr(found, name).tolist() for name in names]), strict=True):
        line = {"id": record.id} | dict(zip(names, values, strict=True))
        file.write(json.dumps(line | {"format_version": 1}) + "\n")


def show(facts: dict[str, Any], store: Path) -> None:
    console, perplexity, decode = report.console(), facts["perplexity"], _decoder(store)

    def error(name: str, form: str) -> str:
        value = facts["standard_errors"][name]
        return f" (standard error {value:{form}})" if math.isfinite(value) else ""

    for side, count in facts["nan_rows"].items():
        if count:
            console.print(
                f"{count:,} of {facts['positions']:,} rows of {side.upper()} are NaN or infinite, "
                "as when float16 overflows. Their KL counts as infinite.\n",
                style="bold red",
            )
    console.print(f"A: {_label(facts, 'a')}\nB: {_label(facts, 'b')}")
    console.print(f"{facts['records']:,} records, {facts['positions']:,} positions\n")
    console.print(f"{_kl_title(facts)}:")
    table = report.table(*(Column(name, justify="right") for name in facts["kl"]))
    table.add_row(*(f"{value:.3g}" for value in facts["kl"].values()))
    console.print(table)
    console.print(f"\nMean KL: {facts['kl']['mean']:.3g}{error('kl_mean', '.2g')}")
    console.print(f"Top-1 agreement: {facts['top1_agreement']:.2%}{error('top1_agreement', '.2%')}")
    line = "Perplexity: A {a:.4f}, B {b:.4f}, B / A {ratio:.4f}".format(**perplexity)
    console.print(f"{line}{error('perplexity_ratio', '.4f')}\n")
    names = ("KL", "record", "position", "after", "A's best", "B's best")
    table = report.table(*(Column(name, overflow="fold") for name in names))
    for place in facts["worst"]:
        texts = map(decode, (place["context_ids"], [place["best_a"]], [place["best_b"]]))
        cells = (f"{place['kl']:.3g}", printable(str(place["id"])), str(place["position"]), *texts)
        table.add_row(*map(Text, cells))
    console.print(table)


def figure_of(result: Comparison) -> Any:
    from matplotlib.figure import Figure

    facts, figure = result.report, Figure(figsize=(8, 4.5), layout="tight")
    axes, finite = figure.subplots(), result.kl[np.isfinite(result.kl)]
    shown = finite[finite > _MIN_KL]
    low, high = (shown.min() / 1.5, shown.max() * 1.5) if len(shown) else (_MIN_KL, 1)
    axes.hist(shown, np.geomspace(low, high, 61).tolist())
    for name, style in (("mean", "-"), ("p99", "--")):
        if low < (value := facts["kl"][name]) < high:
            axes.axvline(value, color="black", ls=style, label=f"{name} {value:.3g}")
            axes.legend()
    hidden = {"at 0": len(finite) - len(shown), "infinite or NaN": len(result.kl) - len(finite)}
    notes = "".join(f"; {count:,} {what}" for what, count in hidden.items() if count)
    axes.set(xscale="log", xlim=(low, high), xlabel=_kl_title(facts), ylabel="positions")
    figure.suptitle(f"How far B is from A, at {facts['positions']:,} positions{notes}")
    names = (f"{side.upper()}: {_label(facts, side)[-_MAX_NAME_CHARS:]}" for side in "ab")
    axes.set_title("\n".join(names), loc="left", fontsize="small", parse_math=False)
    return figure


def plot(result: Comparison, file: Path) -> None:
    with files.replacing(file) as partial:
        figure_of(result).savefig(partial, format=file.suffix[1:] or "png")


def _label(facts: dict[str, Any], side: str) -> str:
    given = " ".join([facts[side], *facts.get(f"{side}_flags", ())])
    return printable(", ".join(filter(None, (given, facts.get(f"{side}_precision")))))


def _strict(value: Any) -> Any:
    """Replaces NaN and infinities, which strict JSON lacks, with "nan", "inf" and "-inf"."""
    return json.loads(json.dumps(value), parse_constant=lambda name: str(float(name)))


def _kl_title(facts: dict[str, Any]) -> str:
    kind = "exact" if facts["kl_is_exact"] else "a lower bound, from top-k rows"
    at = "" if facts["temperature"] == 1 else f" at temperature {facts['temperature']:g}"
    return f"KL(A || B) in nats{at}, {kind}"


def _decoder(store: Path) -> Callable[[list[int]], str]:
    try:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(store / manifest.TOKENIZER))
    except Exception:  # A store may have no tokenizer. The ids are then shown as they are.
        return str
    return lambda ids: quote(tokenizer.decode(ids, skip_special_tokens=False))
