"""A ranking as a figure for a paper: the curves, over a table that is also their legend."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from rollscope.atomic import replacing
from rollscope.core.errors import InputError, require
from rollscope.core.wording import printable
from rollscope.runs.ranking import Ranking
from rollscope.runs.ranking_text import COLUMNS, caption_of, rows_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = (".pdf", ".svg", ".png")
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # a name with two dollar signs is still text
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_AXIS_NAMES = {"episode/return/mean": "Episode return", "eval/episode/return/mean": "Evaluation return"}
_WIDTH, _CURVES_HEIGHT, _LINE_HEIGHT = 6.4, 3.4, 0.2
_RIGHT_EDGES = (0.47, 0.58, 0.8, 1.0)
_NAME_COLUMNS, _NOTE_COLUMNS = 28, 115


def check_output(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"The name of {path} must end in one of {', '.join(_FORMATS)}.")


def draw(ranking: Ranking, path: Path) -> None:
    style = require("matplotlib.style", extra="plot")
    from matplotlib.figure import Figure

    rows = [(_wrapped(name), *cells) for name, *cells in rows_of(ranking)]
    notes = [caption_of(ranking), *map(printable, ranking.notes)]
    footer = [line for note in notes for line in textwrap.wrap(note, _NOTE_COLUMNS)]
    lines = 1.5 + sum(row[0].count("\n") + 1 for row in rows) + len(footer)
    with style.context(["default", _STYLE]):
        figure = Figure((_WIDTH, _CURVES_HEIGHT + lines * _LINE_HEIGHT), layout="constrained")
        curves, table = figure.subplots(2, height_ratios=(_CURVES_HEIGHT, lines * _LINE_HEIGHT * 1.2))
        _draw_curves(curves, ranking)
        _draw_table(table, rows, footer, lines)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                figure.savefig(draft, format=path.suffix[1:].lower(), dpi=200)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _draw_curves(axes: "Axes", ranking: Ranking) -> None:
    from matplotlib.ticker import EngFormatter

    for place, standing in reversed(list(enumerate(ranking.standings))):  # so that the best is on top
        colour, dashes = _pen(place)
        steps, values = standing.curve
        axes.plot(steps, values, color=colour, linestyle=dashes, marker="o" if len(steps) == 1 else "")
        if standing.band is not None:
            axes.fill_between(
                steps, standing.band[0], standing.band[1], color=colour, alpha=0.18, linewidth=0
            )
    axes.set(xlabel="Environment steps", ylabel=_AXIS_NAMES.get(ranking.key, printable(ranking.key)))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25, linewidth=0.5)


def _draw_table(axes: "Axes", rows: list[tuple[str, ...]], footer: list[str], lines: float) -> None:
    axes.set(xlim=(0, 1), ylim=(lines, 0))
    axes.set_axis_off()
    top = 0.0
    for place, (name, *cells) in enumerate([COLUMNS, *rows], -1):
        axes.text(0.06, top + 0.15, name, va="top", size=8)
        for edge, cell in zip(_RIGHT_EDGES, cells, strict=True):
            axes.text(edge, top + 0.15, cell, ha="right", va="top", size=8)
        if place >= 0:
            colour, dashes = _pen(place)
            axes.plot([0, 0.045], [top + 0.45] * 2, color=colour, linestyle=dashes)
        top += name.count("\n") + 1
        if place in (-1, len(rows) - 1):
            axes.axhline(top, color="black", linewidth=0.5)
            top += 0.2
    axes.text(0, top + 0.1, "\n".join(footer), va="top", size=6.5, color="0.3", linespacing=1.5)


def _pen(place: int) -> tuple[str, str]:
    turn, colour = divmod(place, len(_COLOURS))
    return _COLOURS[colour], _DASHES[turn % len(_DASHES)]


def _wrapped(name: str) -> str:
    return "\n".join(textwrap.wrap(name.replace(",", ", "), _NAME_COLUMNS, break_on_hyphens=False))
