"""Show tasks as scalars, histograms and a table, for rollout files and live training alike."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rollscope.core.records import Cell, Histogram, Table
from rollscope.datasets.profile.verdicts import VERDICTS, judge, verdict_counts

MAX_TABLE_ROWS = 200
_PASS_RATE_BINS = 20

Report = dict[str, float | Histogram | Table | str]
"""What `Record.add` takes."""


class TaskSummary(NamedTuple):
    """Sums up one task's `count` rewards or returns, with their population `std`.

    `passes` is how many reached the threshold. With a count of 0 the other figures are ignored.
    """

    task: int | str
    count: int  # type: ignore[assignment]
    mean: float
    std: float
    min: float
    max: float
    passes: int | None = None


def report_tasks(
    summaries: Iterable[TaskSummary],
    *,
    prefix: str = "profile",
    pass_threshold: float | None = None,
    max_rows: int = MAX_TABLE_ROWS,
    verdicts: np.ndarray | None = None,
) -> Report:
    """Judge each task unless `verdicts` are given, and give what a tracker should show.

    The keys under `prefix/` are `tasks`, `verdict/<name>` (shares), `reward/mean` (over tasks),
    `task_reward` (a histogram of task means) and `per_task` (a table of at most `max_rows` rows).
    Summaries with `passes` add `pass_rate/mean` and `task_pass_rate` (a histogram).
    """
    tasks = list(summaries)
    report: Report = {"tasks": float(len(tasks))}
    if tasks:
        _, counts, _, _, lows, highs, _ = zip(*tasks, strict=True)
        verdicts = judge(counts, lows, highs, pass_threshold) if verdicts is None else verdicts
        report |= {f"verdict/{name}": count / len(tasks) for name, count in verdict_counts(verdicts).items()}
        report["per_task"] = _table(tasks, verdicts, max_rows)
    means = [float(task.mean) for task in tasks if task.count and math.isfinite(task.mean)]
    if histogram := Histogram.of(means):
        report |= {"reward/mean": float(np.mean(means)), "task_reward": histogram}
    report |= pass_rate_report([rate for rate in map(_pass_rate, tasks) if rate is not None])
    return prefixed(prefix, report)


def pass_rate_report(rates: list[float]) -> Report:
    if not rates:
        return {}
    binned, _ = np.histogram(rates, np.arange(_PASS_RATE_BINS + 1) / _PASS_RATE_BINS)
    histogram = Histogram.between(0.0, 1.0, binned.tolist())
    return {"pass_rate/mean": float(np.mean(rates)), "task_pass_rate": histogram}


def prefixed(prefix: str, report: Report) -> Report:
    return {f"{prefix.rstrip('/')}/{key}": value for key, value in report.items()}


def spread_evenly(count: int, most: int) -> list[int]:
    """Choose at most `most` of the ranks below `count`, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _pass_rate(task: TaskSummary) -> float | None:
    return float(task.passes / task.count) if task.count and task.passes is not None else None


def _table(tasks: list[TaskSummary], verdicts: np.ndarray, max_rows: int) -> Table:
    shown, note = list(range(len(tasks))), ""
    if len(tasks) > max_rows:
        # The first rows of a sorted dataset would all be alike.
        ranked = np.argsort([task.mean if task.count else math.inf for task in tasks], kind="stable")
        shown = ranked[spread_evenly(len(tasks), max_rows)].tolist()
        note = f"{max_rows:,} of {len(tasks):,} tasks, spread evenly from the lowest mean to the highest."
    columns: tuple[str, ...] = ("task", "verdict", "count", "mean", "std", "min", "max")
    if any(task.passes is not None for task in tasks):
        columns += ("pass_rate",)
    # wandb refuses a column of mixed types.
    as_id = str if any(isinstance(task.task, str) for task in tasks) else int

    def cells(task: TaskSummary, verdict: int) -> tuple[Cell, ...]:
        figures = [float(x) if task.count else None for x in (task.mean, task.std, task.min, task.max)]
        row = (as_id(task.task), VERDICTS[verdict], int(task.count), *figures, _pass_rate(task))
        return row[: len(columns)]

    return Table(columns, tuple(cells(tasks[index], verdicts[index]) for index in shown), note)
