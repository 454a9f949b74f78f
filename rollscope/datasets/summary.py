"""The overall figures of a profile: the object that `rollscope profile --json` prints."""

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.records import Table
from rollscope.datasets.estimates import interval_of_mean, pass_chances_by_task
from rollscope.datasets.formats import as_id
from rollscope.datasets.grouping import ORPHAN, Grouping, numbers_first
from rollscope.datasets.rows import key_paths
from rollscope.datasets.tally import Tally
from rollscope.datasets.verdicts import judge, verdict_counts

NO_GROUP = "(none)"

_RATIOS = {
    "avg_input_tokens": ("input_tokens", "with_input_tokens"),
    "avg_output_tokens": ("output_tokens", "with_output_tokens"),
    "cut_off_rate": ("cut_off", "rollouts"),
}
_PASS_AT_K = re.compile(r"pass@\d+")


def summarise(grouping: Grouping, by_task: Tally) -> dict[str, Any]:
    everything, task_file = grouping.by_origin, grouping.task_file
    rollouts = int(everything["rollouts"].sum())
    counts = {
        "tasks": len(by_task),
        "rollouts": rollouts,
        "unscored": rollouts - int(everything["scored"].sum()),
        "orphans": rollouts - int(by_task["rollouts"].sum()),
        "tasks_without_rollouts": len(task_file.ids) - len({t.row for t in grouping.tasks()})
        if task_file
        else 0,
        "bad_lines": grouping.bad_lines.count,
        "pass_threshold": grouping.threshold,
    }
    column, groups = _breakdown(grouping, by_task)
    return {
        **counts,
        **{name: value for name, value in _figures(by_task, grouping).items() if name not in counts},
        "by": column,
        "breakdown": groups,
        "notes": grouping.notes(),
        "bad_line_examples": [bad._asdict() for bad in grouping.bad_lines.examples],
    }


def breakdown_table(summary: dict[str, Any], max_rows: int) -> Table:
    """The main figures of the largest groups."""
    groups = summary["breakdown"]
    names = ["tasks", "rollouts", "avg_reward", *(name for name in summary if _PASS_AT_K.fullmatch(name))]
    largest = set(sorted(groups, key=lambda label: -groups[label]["rollouts"])[:max_rows])
    rows = tuple(
        (label, *(group[name] for name in names), group["verdicts"]["mixed"])
        for label, group in groups.items()
        if label in largest
    )
    note = f"The {len(rows):,} largest of {len(groups):,} groups." if len(rows) < len(groups) else ""
    return Table((f"by {summary['by']}", *names, "mixed"), rows, note)


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _figures(tasks: Tally, grouping: Grouping, *, intervals: bool = True) -> dict[str, Any]:
    """Rewards and chances are means over tasks, so that a task with more rollouts weighs no more."""
    config, threshold = grouping.config, grouping.threshold
    verdicts = verdict_counts(
        judge(tasks["scored"], tasks["min"], tasks["max"], threshold, config.min_rollouts)
    )
    figures: dict[str, Any] = {
        "tasks": len(tasks),
        "rollouts": int(tasks["rollouts"].sum()),
        "unscored": int(tasks["rollouts"].sum() - tasks["scored"].sum()),
        "verdicts": {name: count / max(len(tasks), 1) for name, count in verdicts.items()},
        "verdict_counts": verdicts,
    }

    def add_mean(name: str, values: np.ndarray) -> None:
        figures[name] = float(values.mean()) if len(values) else None
        if intervals:
            figures[f"{name}_interval"] = interval_of_mean(values)

    add_mean("avg_reward", tasks.mean()[tasks["scored"] > 0])
    for k in grouping.ks:
        any_pass, all_pass = pass_chances_by_task(tasks["scored"], tasks["passes"], k)
        add_mean(f"pass@{k}", any_pass)
        add_mean(f"pass^{k}", all_pass)
        figures[f"pass@{k}_ineligible"] = len(tasks) - len(any_pass)
    for name, (part, whole) in _RATIOS.items():
        figures[name] = float(tasks[part].sum() / tasks[whole].sum()) if tasks[whole].any() else None
    return figures


def _breakdown(grouping: Grouping, by_task: Tally) -> tuple[str | None, dict[str, Any]]:
    """By the column asked for, or else by agent, or else by verl's step."""
    column, labels = grouping.config.by or "agent", grouping.group_of_origin
    if all(label is None for label in labels):
        if grouping.config.by:
            keys = key_paths(grouping.first_rollouts.row(0))
            of_tasks = (
                f"\nIn tasks: {key_paths(grouping.task_file.rows.row(0))}" if grouping.task_file else ""
            )
            raise InputError(f"No row has {column!r} to break down by.\nKeys found: {keys}{of_tasks}")
        column, labels = "step", [None if step is None else str(step) for _, _, step, _ in grouping.origins]
    if len(by_task) and labels[0] and labels.count(labels[0]) == len(labels):
        return column, {labels[0]: _figures(by_task, grouping, intervals=False)}
    task_of_origin, by_origin = grouping.task_of_origin, grouping.by_origin
    members: dict[str, list[int]] = defaultdict(list)
    for origin in np.flatnonzero(task_of_origin != ORPHAN).tolist():
        members[labels[origin] or NO_GROUP].append(origin)
    if members.keys() <= {NO_GROUP}:
        return None, {}
    groups = {}
    for label in sorted(members, key=lambda label: numbers_first(as_id(label, column) or 0)):
        origins = np.array(members[label])
        tasks, which = np.unique(task_of_origin[origins], return_inverse=True)
        groups[label] = _figures(by_origin.take(origins).merged(which, len(tasks)), grouping, intervals=False)
    return column, groups
