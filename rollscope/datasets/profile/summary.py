"""Sum up a profile as the object that `rollscope profile --json` prints."""

import re

from rollscope.core.errors import InputError
from rollscope.core.records import Table
from rollscope.datasets.formats.batch import EVALUATION
from rollscope.datasets.formats.values import as_id
from rollscope.datasets.profile.figures import Figures, figures_of
from rollscope.datasets.profile.grouping import Grouping, numbers_first
from rollscope.datasets.profile.notes import notes_on
from rollscope.datasets.profile.report import spread_evenly
from rollscope.datasets.profile.tally import Tally
from rollscope.datasets.read.rows import key_paths

NO_GROUP = "(none)"

_PASS_AT_K = re.compile(r"pass@\d+")


def summarise(grouping: Grouping, by_task: Tally) -> Figures:
    everything, tasks, task_file = grouping.by_origin, grouping.tasks, grouping.task_file
    rollouts = int(everything["rollouts"].sum())
    counts = {
        "tasks": len(by_task),
        "rollouts": rollouts,
        "unscored": rollouts - int(everything["graded"].sum()),
        "orphans": rollouts - int(by_task["rollouts"].sum()),
        "tasks_without_rollouts": len(task_file.ids) - len({t.row for t in tasks}) if task_file else 0,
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


def breakdown_table(summary: Figures, max_rows: int) -> Table:
    """Tabulate the main figures of the largest groups, or of steps from the first to the last."""
    groups, labels = summary["breakdown"], list(summary["breakdown"])
    names = ["tasks", "rollouts", "avg_reward", *(name for name in summary if _PASS_AT_K.fullmatch(name))]
    if all(label.removeprefix(f"{EVALUATION}-").isdecimal() for label in labels) and "step" in summary["by"]:
        training = [label for label in labels if label.isdecimal()] if len(labels) > max_rows else []
        steps = training or labels
        shown = {steps[at] for at in spread_evenly(len(steps), max_rows)}
        note = f"{len(shown):,} of {len(labels):,} steps, spread evenly from the first to the last."
    else:
        shown = set(sorted(labels, key=lambda label: -groups[label]["rollouts"])[:max_rows])
        note = f"The {len(shown):,} largest of {len(labels):,} groups."
    rows = tuple(
        (label, *(group[name] for name in names), group["verdicts"]["mixed"])
        for label, group in groups.items()
        if label in shown
    )
    return Table((f"by {summary['by']}", *names, "mixed"), rows, note if len(rows) < len(labels) else "")


def _breakdown(grouping: Grouping, by_task: Tally) -> tuple[str | None, Figures]:
    """Break the figures down by the column asked for, or else by env or agent, or else by step."""
    column = grouping.label_column
    members = grouping.by_label([origin for origins in grouping.of_step.values() for origin in origins])
    if members.keys() == {None} and grouping.config.by:
        keys = key_paths(grouping.origins.first_rollouts.row(0))
        of_tasks = f"\nIn tasks: {key_paths(grouping.task_file.rows.row(0))}" if grouping.task_file else ""
        raise InputError(f"No row has {column!r} to break down by.\nKeys found: {keys}{of_tasks}")
    if members.keys() <= {None}:
        column = "step"
        members = {None if step is None else str(step): own for step, own in grouping.of_step.items()}
    if members.keys() <= {None}:
        return None, {}
    labels = sorted(members, key=lambda label: numbers_first(as_id(label or NO_GROUP, column)))
    tallies = (grouping.merged(members[label])[1] if len(labels) > 1 else by_task for label in labels)
    return column, {
        label or NO_GROUP: figures_of(tally, grouping.rules)
        for label, tally in zip(labels, tallies, strict=True)
    }
