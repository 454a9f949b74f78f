"""Learning curves by group, and the groups in order. The estimates are those of rliable."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.host.seeds import interquartile_mean
from rollscope.core.host.seeds import interval as interval_of
from rollscope.diagnosis.findings.history import Curve
from rollscope.runs.groups import groups_of
from rollscope.runs.tables import RunTable

_POINTS, _SCORED_SHARE = 100, 0.1


@dataclass(frozen=True)
class Standing:
    """One group. With a single seed it has no `interval` and no `band`.

    Attributes:
        scores: Of each seed.
        score: Their interquartile mean.
        band: `[low or high, step]`.
    """

    name: str
    scores: np.ndarray
    score: float
    interval: tuple[float, float] | None
    curve: Curve
    band: np.ndarray | None


@dataclass(frozen=True)
class Ranking:
    """`standings` begin with the best. A seed's score is its mean after `first_step`, up to `last_step`."""

    key: str
    lower_is_better: bool
    first_step: int
    last_step: int
    standings: list[Standing]
    notes: list[str]

    def chance_that_the_best_beats(self, other: Standing) -> float:
        """For a seed drawn from each, where a tie counts half."""
        lead = np.sign(np.subtract.outer(self.standings[0].scores, other.scores)).mean()
        return float(1 - lead if self.lower_is_better else 1 + lead) / 2


def ranking_of(
    tables: Sequence[RunTable],
    key: str,
    *,
    by: Sequence[str] | None = None,
    at: int | None = None,
    lower_is_better: bool = False,
) -> Ranking:
    """Scores are taken at the step `at`, or else at the last that every run has reached."""
    tables, curves, notes = _finite_curves(tables, key)
    ends = [int(curve.steps[-1]) for curve in curves]
    last = min(ends) if at is None else at
    first = int(last * (1 - _SCORED_SHARE))
    if at is None and last < max(ends) * (1 - _SCORED_SHARE):
        notes.append(
            f"{tables[ends.index(last)].name} ends at step {last:,}, and the longest run at {max(ends):,}. "
            "All are scored where the shortest ends. Choose another step with --at."
        )
    names, unclear = groups_of(tables, by)
    groups, unscored = defaultdict(list), []
    for table, name, curve in zip(tables, names, curves, strict=True):
        if (curve.steps[0] <= last and first < curve.steps[-1]) or curve.steps[-1] == last:
            groups[name].append(curve)
        else:
            unscored.append(table.name)
    if not groups:
        raise InputError(f"No run has {key!r} near step {last:,}. The longest ends at step {max(ends):,}.")
    if unscored:
        notes.append(f"Left out, for want of values near step {last:,}: {_listed(unscored)}.")
    if len({repr(table.settings.get("env")) for table in tables}) > 1:
        notes.append("The runs are of different envs, whose scores may not be comparable.")

    standings = [_standing(name, own, first, last) for name, own in groups.items()]
    standings.sort(key=lambda standing: standing.score, reverse=not lower_is_better)
    return Ranking(key, lower_is_better, first, last, standings, [*unclear, *notes])


def _finite_curves(tables: Sequence[RunTable], key: str) -> tuple[list[RunTable], list[Curve], list[str]]:
    kept, curves, lacking = [], [], []
    for table in tables:
        values = table.values[:, table.keys.index(key)] if key in table.keys else table.steps * np.nan
        if (finite := np.isfinite(values)).any():
            kept.append(table)
            curves.append(Curve(table.steps[finite], values[finite]))
        else:
            lacking.append(table.name)
    if not kept:
        raise InputError(f"No run has a finite value of {key!r}. Name one key, and no pattern.")
    return kept, curves, [f"Left out, for want of a finite {key}: {_listed(lacking)}."] * bool(lacking)


def _standing(name: str, curves: Sequence[Curve], first: int, last: int) -> Standing:
    scores = np.array([_score(curve, first, last) for curve in curves])
    steps, values = _lined_up(curves)
    interval, band = None, None
    if len(curves) > 1:
        low, high = interval_of(scores).tolist()
        interval, band = (low, high), interval_of(values)
    middle = Curve(steps, interquartile_mean(values))
    return Standing(name, scores, float(interquartile_mean(scores)), interval, middle, band)


def _score(curve: Curve, first: int, last: int) -> float:
    """The mean under the curve between two steps, which does not depend on how often it was reported."""
    start, end = np.clip([first, last], curve.steps[0], curve.steps[-1])
    steps = np.unique([start, *curve.steps[(start < curve.steps) & (curve.steps < end)], end])
    values = np.interp(steps, *curve)
    return float(np.trapezoid(values, steps) / (end - start) if end > start else values[0])


def _lined_up(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Steps that all seeds cover, and `[seed, step]`. A seed that dropped out would bend the curve."""
    thinned = [_thinned(curve) for curve in curves]
    end = min(curve.steps[-1] for curve in thinned)
    start = min(max(curve.steps[0] for curve in thinned), end)
    steps = np.unique(np.clip(np.concatenate([curve.steps for curve in thinned]), start, end))
    if len(steps) > 2 * _POINTS:
        steps = np.linspace(start, end, 2 * _POINTS)
    return steps, np.array([np.interp(steps, *curve) for curve in thinned])


def _thinned(curve: Curve) -> Curve:
    """Neighbours are averaged, since picking some would keep all their noise."""
    if len(curve.steps) <= 2 * _POINTS:
        return curve
    steps, values = ([part.mean() for part in np.array_split(each, _POINTS)] for each in curve)
    return Curve(np.array(steps), np.array(values))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
