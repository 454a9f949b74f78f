"""The figures of a set of tasks: a whole profile, one group of its breakdown, or one training step."""

import math
from typing import Any

import numpy as np

from rollscope.datasets.profile.estimates import interval_of_mean, majority_chance, pass_chances_by_task
from rollscope.datasets.profile.report import Report
from rollscope.datasets.profile.tally import MOST_COMPONENTS, Floats, Tally
from rollscope.datasets.profile.verdicts import Rules, verdict_counts
from rollscope.diagnosis.findings.group_keys import ACCURACY

_TOKENS = {
    "avg_input_tokens": "input_tokens",
    "avg_output_tokens": "output_tokens",
    "avg_output_tokens_passed": "passed_tokens",
    "avg_output_tokens_failed": "failed_tokens",
}
_LITTLE = 0.05
MEASURES = ("no_signal_rate", "shaping_only_rate", *_TOKENS, "cut_off_rate", "length_correlation")
"""The figures that have no interval."""


def figures_of(tasks: Tally, rules: Rules, *, intervals: bool = False) -> dict[str, Any]:
    """Work out the figures. Rewards and chances are means over tasks, so each task weighs the same."""
    scored = tasks["scored"]
    verdicts = verdict_counts(tasks.verdicts(rules))
    figures: dict[str, Any] = {
        "tasks": len(tasks),
        "rollouts": int(tasks["rollouts"].sum()),
        "unscored": int(tasks["rollouts"].sum() - tasks["graded"].sum()),
        "verdicts": {name: count / max(len(tasks), 1) for name, count in verdicts.items()},
        "verdict_counts": verdicts,
        "no_signal_rate": _mean(tasks.lacks_signal()[tasks["graded"] >= rules.min_rollouts]),
    }

    def add_mean(name: str, values: Floats) -> None:
        figures[name] = _mean(values)
        if intervals:
            figures[f"{name}_interval"] = interval_of_mean(values)

    add_mean("avg_reward", tasks.mean()[scored > 0])
    for k in rules.ks:
        if rules.threshold is None:
            figures[f"pass@{k}"] = figures[f"pass^{k}"] = None
            continue
        any_pass, all_pass = pass_chances_by_task(scored, tasks["passes"], k)
        add_mean(f"pass@{k}", any_pass)
        add_mean(f"pass^{k}", all_pass)
        figures[f"pass@{k}_ineligible"] = len(tasks) - len(any_pass)
        if k > 1 and tasks.has_answers:
            chances = [
                majority_chance(votes, int(n), k) for votes, n in zip(tasks.votes, scored, strict=True)
            ]
            add_mean(f"maj@{k}", _known(np.array(chances)))
    for name, column in _TOKENS.items():
        figures[name] = _share(tasks[column].sum(), tasks[f"with_{column}"].sum())
    if rules.threshold is None:
        figures["avg_output_tokens_passed"] = figures["avg_output_tokens_failed"] = None
    figures["cut_off_rate"] = _share(tasks["cut_off"].sum(), telling_cut_offs(tasks).sum())
    figures["shaping_only_rate"] = _shaping_only_rate(tasks, rules)
    figures["length_correlation"] = _length_correlation(tasks)
    figures["components"] = {
        name: mean
        for name in tasks.components[:MOST_COMPONENTS]
        if (mean := _mean(_known(tasks.component(name)))) is not None
    }
    return figures


def _shaping_only_rate(tasks: Tally, rules: Rules) -> float | None:
    """Give the share of tasks whose rewards differ though their answers are all right, or all wrong.

    Where nothing says which are right, those count whose rewards span little of the range of all.
    """
    if name := next(filter(ACCURACY.fullmatch, tasks.components), None):
        is_settled = np.isin(tasks.component(name), (0, 1))
    elif rules.threshold is not None:
        is_settled = np.isin(tasks.ratio("passes", "scored"), (0, 1))
    else:
        whole = tasks["max"].max(initial=-np.inf) - tasks["min"].min(initial=np.inf)
        is_settled = (tasks["max"] - tasks["min"] < _LITTLE * whole) & (tasks["scored"] > 0)
    shaped = is_settled & ~tasks.lacks_signal()
    return _mean(shaped[tasks["graded"] >= rules.min_rollouts])


def _length_correlation(tasks: Tally) -> float | None:
    """Correlate length and reward within a task, and average over the tasks in which both vary."""
    count, tokens = tasks["scored"], tasks["passed_tokens"] + tasks["failed_tokens"]
    kept = (tasks["with_passed_tokens"] + tasks["with_failed_tokens"] == count) & (count > 2)
    spread = tasks["squared_tokens"] - tokens**2 / np.maximum(count, 1)
    kept &= (spread > 1e-9 * tasks["squared_tokens"]) & (tasks.std() > 1e-6 * np.abs(tasks.mean()))
    together = tasks["tokens_times_reward"][kept] - tokens[kept] * tasks.mean()[kept]
    return _mean(together / np.sqrt(spread[kept] * tasks["spread"][kept]))


def telling_cut_offs(tasks: Tally) -> Floats:
    """Count each task's rollouts that say whether they were cut off. No mark is a no, if others have one."""
    return tasks["with_cut_off"] + tasks["unmarked"] * tasks["with_cut_off"].any()


def figures_report(figures: dict[str, Any]) -> Report:
    """Put the figures under the keys that the trackers show, without a prefix."""
    report: Report = {f"verdict/{name}": share for name, share in figures["verdicts"].items()}
    report |= {f"component/{name}": mean for name, mean in figures["components"].items()}
    for name, value in figures.items():
        if value is None:
            continue
        if name == "avg_reward":
            report["reward/mean"] = value
        elif name in ("tasks", "rollouts", "unscored", *MEASURES) or name.startswith(
            ("pass@", "pass^", "maj@")
        ):
            if isinstance(value, list):
                name = name.removesuffix("_interval")
                report[f"{name}_low"], report[f"{name}_high"] = value
            else:
                report[name] = float(value)
    return report


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
