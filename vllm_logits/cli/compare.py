"""`vllm-logits compare`: how far one store's logits are from another's."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.table import Column
from rich.text import Text

from vllm_logits import files
from vllm_logits.cli import report
from vllm_logits.cli.terminal import check_writable, needing, printable, reporting
from vllm_logits.store import compare as comparing
from vllm_logits.store import manifest, open_store


def compare(
    a: Annotated[Path, typer.Argument(help="The reference, such as the original model's store.")],
    b: Annotated[Path, typer.Argument(help="A store of the same texts.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also plot the KL.")] = None,
) -> None:
    """KL(A || B), top-1 agreement, perplexity, and the positions that differ most."""
    with reporting():
        if plot is not None:
            check_writable(plot)
            with needing("plot"):
                import matplotlib  # noqa: F401
        result = comparing.compare(open_store(a), open_store(b))
        if as_json:
            print(json.dumps({"format_version": 1} | _strict(result.report), indent=2))
        else:
            _show(result.report, _decoder(a))
        if plot is not None:
            _plot(result, plot)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _strict(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _kl_title(facts: dict[str, Any]) -> str:
    kind = "exact" if facts["kl_is_exact"] else "a lower bound, from top-k rows"
    at = "" if facts["temperature"] == 1 else f" at temperature {facts['temperature']:g}"
    return f"KL(A || B) in nats{at}, {kind}"


def _show(facts: dict[str, Any], decode: Callable[[list[int]], str]) -> None:
    console, perplexity = report.console(), facts["perplexity"]
    console.print(f"{facts['records']:,} records, {facts['positions']:,} positions\n")
    console.print(f"{_kl_title(facts)}:")
    table = report.table(*(Column(name, justify="right") for name in facts["kl"]))
    table.add_row(*(f"{value:.3g}" for value in facts["kl"].values()))
    console.print(table)
    console.print(f"\nTop-1 agreement: {facts['top1_agreement']:.2%}")
    console.print("Perplexity: A {a:.4f}, B {b:.4f}, B / A {ratio:.4f}\n".format(**perplexity))
    names = ("KL", "record", "position", "after", "A's best", "B's best")
    table = report.table(*(Column(name, overflow="fold") for name in names))
    for place in facts["worst"]:
        texts = (
            decode(ids) for ids in (place["context_ids"], [place["best_a"]], [place["best_b"]])
        )
        cells = (f"{place['kl']:.3g}", printable(str(place["id"])), str(place["position"]), *texts)
        table.add_row(*map(Text, cells))
    console.print(table)


def _decoder(store: Path) -> Callable[[list[int]], str]:
    try:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(store / manifest.TOKENIZER))
    except Exception:  # the ids will do
        return str
    return lambda ids: report.quote(tokenizer.decode(ids, skip_special_tokens=False))


def _plot(result: comparing.Comparison, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="tight")
    axes, shown = figure.subplots(), result.kl.clip(1e-8, 1e2)
    axes.hist(shown, np.geomspace(1e-8, 1e2, 81).tolist())
    for name, style in (("mean", "-"), ("p99", "--")):
        value = result.report["kl"][name]
        axes.axvline(
            np.clip(value, 1e-8, 1e2), color="black", ls=style, label=f"{name} {value:.3g}"
        )
    axes.set(xscale="log", xlabel=_kl_title(result.report), ylabel="positions")
    axes.legend()
    with files.replacing(file) as partial:
        figure.savefig(partial, format=file.suffix[1:] or "png")
