"""Work out the figures of a set of tasks: a whole profile, one group of its breakdown, or one step."""

import math
from itertools import repeat
from typing import Any

import numpy as np

from rollscope.datasets.config import Rules
from rollscope.datasets.formats.batch import MOST_COMPONENTS, Flags, Floats
from rollscope.datasets.profile.estimates import interval_of_mean, majority_chance, pass_chances_by_task
from rollscope.datasets.profile.report import Report
from rollscope.datasets.profile.tally import Tally
from rollscope.datasets.profile.verdicts import verdict_counts
from rollscope.diagnosis.findings.group_keys import ACCURACY

Figures = dict[str, Any]
"""A JSON object, some of whose keys depend on the settings, as `pass@4` does."""

_TOKENS = ("input_tokens", "output_tokens", "output_tokens_passed", "output_tokens_failed")
_LITTLE = 0.05
MEASURES = (
    "no_signal_rate", "shaping_only_rate", *(f"avg_{name}" for name in _TOKENS),
    "cut_off_rate", "length_correlation",
)  # fmt: skip
"""The figures that have no interval."""


def figures_of(tasks: Tally, rules: Rules, *, intervals: bool = False) -> Figures:
    """Work out the figures. Rewards and chances are means over tasks, so each task weighs the same."""
    verdicts, is_judged = verdict_counts(tasks.verdicts(rules)), tasks["graded"] >= rules.min_rollouts
    figures: Figures = {
        "tasks": len(tasks),
        "rollouts": int(tasks["rollouts"].sum()),
        "unscored": int(tasks["rollouts"].sum() - tasks["graded"].sum()),
        "verdicts": {name: count / max(len(tasks), 1) for name, count in verdicts.items()},
        "verdict_counts": verdicts,
        "no_signal_rate": _mean(tasks.lacks_signal()[is_judged]),
    }
    chances = {f"{kind}{k}": values for (kind, k), values in chances_of(tasks, rules).items()}
    for name, values in {"avg_reward": tasks.mean(), **chances}.items():
        figures[name] = _mean(values)
        if intervals:
            figures[f"{name}_interval"] = interval_of_mean(values[~np.isnan(values)])
        if name.startswith("pass^"):
            figures[f"{name.replace('^', '@')}_ineligible"] = int(np.isnan(values).sum())
    if rules.threshold is None:
        figures |= dict.fromkeys(f"{kind}{k}" for k in rules.ks for kind in ("pass@", "pass^"))
    for name in _TOKENS:
        figures[f"avg_{name}"] = _share(tasks[name], tasks[f"with_{name}"])
    if rules.threshold is None:
        figures["avg_output_tokens_passed"] = figures["avg_output_tokens_failed"] = None
    components = components_of(tasks)
    return figures | {
        "cut_off_rate": _share(tasks["cut_off"], tasks.with_ending()),
        "shaping_only_rate": _mean((_is_settled(tasks, rules) & ~tasks.lacks_signal())[is_judged]),
        "length_correlation": _length_correlation(tasks),
        "components": {name: mean for name, own in components.items() if (mean := _mean(own)) is not None},
    }


def chances_of(tasks: Tally, rules: Rules) -> dict[tuple[str, int], Floats]:
    """Give each task's pass@k, pass^k and maj@k, or NaN, under keys such as `("pass@", 4)`."""
    chances, scored, votes = {}, tasks["scored"], tasks.votes
    for k in [] if rules.threshold is None else rules.ks:
        chances["pass@", k], chances["pass^", k] = pass_chances_by_task(scored, tasks["passes"], k)
        if k > 1 and votes:
            chances["maj@", k] = np.array(list(map(majority_chance, votes, map(int, scored), repeat(k))))
    return chances


def components_of(tasks: Tally) -> dict[str, Floats]:
    return {name: tasks.average(f"component/{name}") for name in tasks.components[:MOST_COMPONENTS]}


def _is_settled(tasks: Tally, rules: Rules) -> Flags:
    """Say whether a task's answers are all right or all wrong.

    Where nothing says which are right, those count whose rewards span little of the range of all.
    """
    if name := next(filter(ACCURACY.fullmatch, tasks.components), None):
        return np.isin(tasks.average(f"component/{name}"), (0, 1))
    if rules.threshold is not None:
        return np.isin(tasks.pass_rate(), (0, 1))
    whole = tasks["max"].max(initial=-np.inf) - tasks["min"].min(initial=np.inf)
    return (tasks["max"] - tasks["min"] < _LITTLE * whole) & (tasks["scored"] > 0)


def _length_correlation(tasks: Tally) -> float | None:
    """Correlate length and reward within a task, and average over the tasks in which both vary."""
    count, tokens = tasks["scored"], tasks["output_tokens_passed"] + tasks["output_tokens_failed"]
    kept = (tasks["with_output_tokens_passed"] + tasks["with_output_tokens_failed"] == count) & (count > 2)
    spread = tasks["squared_tokens"] - tokens**2 / np.maximum(count, 1)
    kept &= (spread > 1e-9 * tasks["squared_tokens"]) & (tasks.std() > 1e-6 * np.abs(tasks.mean()))
    together = tasks["tokens_times_reward"][kept] - tokens[kept] * tasks.mean()[kept]
    return _mean(together / np.sqrt(spread[kept] * tasks["spread"][kept]))


def figures_report(figures: Figures) -> Report:
    """Put the figures under the keys that the trackers show, without a prefix."""
    report = {f"verdict/{name}": share for name, share in figures["verdicts"].items()}
    report |= {f"component/{name}": mean for name, mean in figures["components"].items()}
    report |= {name: figures[name] for name in ("tasks", "rollouts", "unscored", *MEASURES)}
    report["reward/mean"] = figures["avg_reward"]
    for name in (name for name in figures if name.startswith(("pass@", "pass^", "maj@"))):
        if not name.endswith("_interval"):
            report[name] = figures[name]
            report[f"{name}_low"], report[f"{name}_high"] = figures.get(f"{name}_interval") or (None, None)
    return {key: float(value) for key, value in report.items() if value is not None}


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _mean(values: Floats | Flags) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def _share(part: Floats, whole: Floats) -> float | None:
    return float(part.sum() / whole.sum()) if whole.any() else None
