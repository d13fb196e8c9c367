"""Formats the result of `lens` as tables for a terminal, and as a heat map."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Column
from rich.text import Text

from vllm_logits import files
from vllm_logits.cli import report
from vllm_logits.escaping import printable, quote

_FIRST_COLUMN = "layer"
_MOST_CHARS = 12  # A cell of the heat map has room for this many characters.
_FONT = "DejaVu Sans Mono"  # It comes with matplotlib.
_LABEL: dict[str, Any] = {"family": _FONT, "size": 9, "ha": "center", "parse_math": False}


class Predictions(NamedTuple):
    """What L layers predict at T positions.

    Attributes:
        tokens: `[T]`, the text's token at each position.
        best, probabilities: `[L][T]`, each layer's best next token, and its probability.
    """

    layers: list[int]
    tokens: list[str]
    best: list[list[str]]
    probabilities: list[list[float]]


def show(found: Predictions) -> None:
    """Prints a row for each layer. Positions that do not fit the terminal go in further tables."""
    console = report.console()
    columns = [_column(found, position) for position in range(len(found.tokens))]
    for group in _side_by_side(columns, console.width - len(_FIRST_COLUMN)):
        headers = (Column(cells[0], overflow="fold") for cells in group)
        table = report.table(Column(_FIRST_COLUMN, justify="right"), *headers)
        for row, layer in enumerate(found.layers, 1):
            table.add_row(str(layer), *(cells[row] for cells in group))
        console.print(table)
        console.print()
    console.print("Under each token is each layer's best next token, with its probability.")


def _column(found: Predictions, position: int) -> list[Text]:
    """Returns a position's token, and then a cell for each layer."""
    cells = [Text(quote(found.tokens[position]))]
    for best, probabilities in zip(found.best, found.probabilities, strict=True):
        probability, token = probabilities[position], quote(best[position])
        cells.append(Text(f"{probability:4.0%} {token}", report.style_of(probability)))
    return cells


def _side_by_side(columns: list[list[Text]], width: int) -> Iterator[list[list[Text]]]:
    group, used = list[list[Text]](), 0
    for cells in columns:
        own = max(cell.cell_len for cell in cells) + 2  # Two spaces separate the columns.
        if group and used + own > width:
            yield group
            group, used = [], 0
        group.append(cells)
        used += own
    yield group


def check_format(file: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if _format_of(file) not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot cannot write {file}. Give a name such as lens.png or lens.svg.")


def figure_of(found: Predictions, model: str) -> Any:
    from matplotlib.figure import Figure

    rows, columns = len(found.layers), len(found.tokens)
    size = max(6, 2 + 1.0 * columns), max(3, 1.6 + 0.26 * rows)
    axes = (figure := Figure(figsize=size, layout="constrained")).subplots()
    image = axes.imshow(found.probabilities, "Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    for row, column in itertools.product(range(rows), range(columns)):
        color = "white" if found.probabilities[row][column] > 0.6 else "black"
        label = _short(found.best[row][column])
        axes.text(column, row, label, color=color, va="center", weight="bold", **_LABEL)
    axes.set_xticks(range(columns), list(map(_short, found.tokens)), **_LABEL)
    axes.set_yticks(range(rows), list(map(str, found.layers)), size=9)
    axes.set(xlabel="token of the text", ylabel="layer")
    figure.suptitle(f"Each layer's best next token\n{printable(model)[-60:]}", parse_math=False)
    figure.colorbar(image, label="its probability", aspect=30)
    return figure


def plot(found: Predictions, model: str, file: Path) -> None:
    with files.replacing(file) as partial:
        figure_of(found, model).savefig(partial, format=_format_of(file))


def _short(token: str) -> str:
    """Returns a token as a label, in which spaces can be seen. What the font lacks is escaped."""
    from matplotlib.font_manager import findfont, get_font

    has, label = get_font(findfont(f"{_FONT}:bold")).get_char_index, printable(token)
    label = "".join(c if has(ord(c)) else c.encode("unicode_escape").decode() for c in label)
    label = label.replace(" ", "\N{OPEN BOX}")
    return (
        label if len(label) <= _MOST_CHARS else label[: _MOST_CHARS - 1] + "\N{HORIZONTAL ELLIPSIS}"
    )


def _format_of(file: Path) -> str:
    return file.suffix[1:].lower() or "png"
