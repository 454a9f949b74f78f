"""The overall figures of a profile: the object that `rollscope profile --json` prints."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.records import Table
from rollscope.datasets.formats.values import as_id
from rollscope.datasets.profile.figures import figures_of
from rollscope.datasets.profile.grouping import ORPHAN, Grouping, numbers_first
from rollscope.datasets.profile.notes import notes_on
from rollscope.datasets.profile.tally import Tally
from rollscope.datasets.read.rows import key_paths

NO_GROUP = "(none)"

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
        "duplicates": grouping.repeats,
        "bad_lines": grouping.bad_lines.count,
        "pass_threshold": grouping.rules.threshold,
    }
    figures = figures_of(by_task, grouping.rules, intervals=True)
    column, groups = _breakdown(grouping, by_task)
    return {
        **counts,
        **{name: value for name, value in figures.items() if name not in counts},
        "by": column,
        "breakdown": groups,
        "notes": notes_on(grouping),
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


def _breakdown(grouping: Grouping, by_task: Tally) -> tuple[str | None, dict[str, Any]]:
    """By the column asked for, or else by agent, or else by step."""
    column, labels = grouping.config.by or "agent", grouping.group_of_origin
    if all(label is None for label in labels):
        if grouping.config.by:
            keys = key_paths(grouping.first_rollouts.row(0))
            of_tasks = (
                f"\nIn tasks: {key_paths(grouping.task_file.rows.row(0))}" if grouping.task_file else ""
            )
            raise InputError(f"No row has {column!r} to break down by.\nKeys found: {keys}{of_tasks}")
        column, labels = "step", [None if c.step is None else str(c.step) for c, _, _ in grouping.origins]
    if len(by_task) and labels[0] and labels.count(labels[0]) == len(labels):
        return column, {labels[0]: figures_of(by_task, grouping.rules)}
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
        groups[label] = figures_of(by_origin.take(origins).merged(which, len(tasks)), grouping.rules)
    return column, groups
