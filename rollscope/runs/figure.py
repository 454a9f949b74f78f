"""A ranking as a figure for a paper: the curves of each env, and across envs the performance profiles."""

import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from rollscope.core.errors import InputError
from rollscope.core.host.scores import DIVERGED
from rollscope.core.host.seeds import interquartile_mean, interval
from rollscope.core.wording import printable
from rollscope.runs.ranking import Ranking, Standing
from rollscope.runs.run import Curve
from rollscope.runs.scoring import Scored
from rollscope.runs.table import cells_of

_STYLE = {
    "font.size": 7,
    "axes.titlesize": 7,
    "text.parse_math": False,  # a name with two dollar signs is still text
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart. In grey, the dashes and markers do that.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv*xP<+"
_MOST_BANDS, _POINTS = 6, 100
_AXIS_NAMES = {"episode/return/mean": "Episode return", "eval/episode/return/mean": "Evaluation return"}
_LEAST_PANEL_WIDTH, _LINE_HEIGHT, _LETTERS_AN_INCH = 1.6, 0.15, 19


def draw(ranking: Ranking, path: Path, suffix: str, width: float, *, by_time: bool) -> None:
    """Write the figure, `width` inches wide. Beyond ten settings, the worse ones are thin and grey."""
    envs, has_profiles = list(ranking.last_steps), len(ranking.last_steps) > 1
    y_name = _AXIS_NAMES.get(ranking.key, printable(ranking.key))
    fonts, (y_name, *texts) = _with_fonts([y_name, *map(printable, envs), *_legend(ranking)])
    legend = [textwrap.fill(text, int(_LETTERS_AN_INCH * (width - 0.5))) for text in texts[len(envs) :]]
    panels = len(envs) + has_profiles
    columns = min(panels, max(int(width // _LEAST_PANEL_WIDTH), 1))
    rows = math.ceil(panels / columns)
    legend_lines = sum(text.count("\n") + 1 for text in legend) + 1
    height = rows * (0.45 + 0.6 * width / columns) + _LINE_HEIGHT * legend_lines
    with style.context(["default", _STYLE, {"font.family": fonts}]):
        figure = Figure((width, height), layout="constrained")
        for place, (env, title) in enumerate(zip(envs, texts, strict=False)):
            axes = figure.add_subplot(rows, columns, place + 1, title=title * has_profiles)
            _draw_curves(axes, ranking, env, y_name * (place % columns == 0), by_time)
        if has_profiles:
            _draw_profiles(figure.add_subplot(rows, columns, panels), ranking.standings)
        samples = [Line2D([], [], **_pen(place)) for place in range(len(legend) - 1)]
        box = figure.legend(samples, ["."] * len(samples), title=legend[0], loc="outside lower left")
        box.set_alignment("left")
        for label, text in zip(box.get_texts(), legend[1:], strict=True):
            label.set_text(text)  # given at once, a name that begins with _ would be skipped
        figure.savefig(path, format=suffix[1:], dpi=300)


def _legend(ranking: Ranking) -> list[str]:
    """Return the legend's title, and an entry for each setting that has a line style of its own."""
    heading, *rows = cells_of(ranking)
    lines = []
    for name, seeds, score, ends, *_ in rows:
        remarks = [f"[{ends.replace(' to ', ', ')}]"] * bool(ends) + re.findall(r"\(.*\)", seeds)
        lines.append(" ".join([f"{name.replace(',', ', ')}:", score or "lacks an env", *remarks]))
    if len(lines) > len(_MARKERS):
        lines[len(_MARKERS) :] = [f"{len(lines) - len(_MARKERS)} more"]
    return [f"{heading[2]} score [{heading[3]}]", *lines]


def _pen(place: int, *, is_short: bool = False) -> dict[str, Any]:
    if place >= len(_MARKERS):
        return {"color": "0.7", "linewidth": 0.5, "zorder": 1.5}
    return {
        "color": _COLOURS[place % len(_COLOURS)],
        "linestyle": _DASHES[place % len(_DASHES)],
        "marker": _MARKERS[place],
        "markevery": None if is_short else (0.04 * place, 0.25),
        "zorder": 3 - place / len(_MARKERS),  # so that the best is on top
    }


def _draw_curves(axes: Axes, ranking: Ranking, env: str, y_name: str, by_time: bool) -> None:
    curves = {
        place: _interpolated([_downsampled(seed, by_time) for seed in standing.by_env[env]])
        for place, standing in enumerate(ranking.standings)
        if env in standing.by_env
    }
    # Matplotlib's margins overflow near the largest float.
    is_huge = any((abs(values[values > DIVERGED]) > 1e300).any() for _, values in curves.values())
    unit = ranking.sign * (1e300 if is_huge else 1)
    for place, (x, values) in curves.items():
        middle = interquartile_mean(values) / unit
        axes.plot(x, middle, **_pen(place, is_short=bool(np.isfinite(middle).sum() < 2)))
    if not by_time and ranking.last_steps[env] < 0.99 * max(x[-1] for x, _ in curves.values()):
        axes.axvline(ranking.last_steps[env], color="0.4", linewidth=0.5)  # where the runs are scored
    axes.margins(x=0.02, y=0.12)
    axes.set_ylim(axes.get_ylim())  # the interval of two seeds would flatten the curves
    for place, (x, values) in curves.items():
        is_sound = (values > DIVERGED).all(axis=0)
        if place < _MOST_BANDS and len(values) > 1 and is_sound.any():
            low, high = interval(values[:, is_sound] / unit)
            axes.fill_between(x[is_sound], low, high, color=_pen(place)["color"], alpha=0.15, linewidth=0)
    axes.set_xlabel("Seconds of training" if by_time else "Environment steps")
    axes.set_ylabel(f"{y_name} ÷ 1e300" if is_huge else y_name)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] > 1000 else "{x:g}")


def _downsampled(seed: Scored, by_time: bool) -> Curve:
    """Average a long curve down, which also smooths it, and hold its last value to the end of the run."""
    steps, values = seed.curve.where(is_finite := seed.curve.values > DIVERGED)
    if len(steps) > 2 * _POINTS:
        steps, values = (
            np.array([(part / len(part)).sum() for part in np.array_split(each, _POINTS)])
            for each in (steps, values)
        )
    end, last = (seed.run.last_step, values[-1]) if is_finite.all() else (seed.curve.steps[-1], DIVERGED)
    steps, values = np.append(steps, end), np.append(values, last)
    if not by_time:
        return Curve(steps, values)
    if np.isnan(seed.run.clock.values).any():
        raise InputError(f"{printable(seed.run.name)} has no wall times in its files. Plot it by steps.")
    return Curve(np.interp(steps, *seed.run.clock), values)


def _interpolated(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate the seeds as `[seed, x]` on a grid that all cover, as one that ended would bend the IQM."""
    end = min((x[-1] for x, values in curves if values[-1] > DIVERGED), default=max(x[-1] for x, _ in curves))
    start = min(max(x[0] for x, _ in curves), end)
    grid = np.unique(np.clip(np.concatenate([x for x, _ in curves]), start, end))
    if len(grid) > 2 * _POINTS:
        grid = np.linspace(start, end, 2 * _POINTS)
    rows = np.full((len(curves), len(grid)), DIVERGED)
    for row, (x, values) in zip(rows, curves, strict=True):
        if (is_finite := values > DIVERGED).any():
            is_before = grid < x[~is_finite].min(initial=grid[-1] + 1)
            row[is_before] = 4 * np.interp(grid[is_before], x[is_finite], values[is_finite] / 4)
    return grid, rows


def _draw_profiles(axes: Axes, standings: Sequence[Standing]) -> None:
    scores = np.concatenate([own for standing in standings for own in standing.scores.values()])
    ends = [0, 1, *scores[scores > DIVERGED]]
    thresholds = np.linspace(min(ends), max(ends), 2 * _POINTS)
    for place, standing in enumerate(standings):
        if standing.score is not None:
            axes.plot(thresholds, standing.shares_above(thresholds), **_pen(place))
    axes.set(title="Performance profile", xlabel="Normalised score", ylabel="Share of runs above")
    axes.set_ylim(-0.04, 1.04)


def _with_fonts(texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """Choose installed fonts that have the texts' letters, and spell out the letters that none has."""
    families, missing = ["DejaVu Sans"], {letter for text in texts for letter in text if not letter.isascii()}
    regular = (
        font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)
    )
    for font in sorted(regular, key=lambda font: (font.name != families[0], font.name)):
        if missing and "Last Resort" not in font.name:  # that one has a placeholder for every letter
            has = font_manager.get_font(font.fname).get_char_index
            if found := {letter for letter in missing if has(ord(letter))}:
                families.append(font.name)
                missing -= found
    spelt = {ord(letter): f"[U+{ord(letter):04X}]" for letter in missing}
    return families, [text.translate(spelt) for text in texts]
