"""Stored profiles: read them back, and compare two of them task by task."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from rollscope.core.errors import InputError
from rollscope.core.records import Histogram, Table
from rollscope.core.wording import counted
from rollscope.datasets.formats.prompts import prompt_id, prompt_of
from rollscope.datasets.formats.values import NG_INDEX, as_id
from rollscope.datasets.profile.estimates import interval_of_mean
from rollscope.datasets.profile.report import MAX_TABLE_ROWS, Report, spread_evenly
from rollscope.datasets.profile.rewards import RewardProfile
from rollscope.datasets.profile.schema import FORMAT, TaskProfile, is_profile_row
from rollscope.datasets.profile.verdicts import Verdict
from rollscope.datasets.read.files import StrPath
from rollscope.datasets.read.rows import BadLines, key_paths, read_rows

_SAME = 1e-12  # the order of a sum may move a mean this much


def read_profile(path: StrPath, bad_lines: BadLines | None = None) -> Iterator[TaskProfile]:
    """The rows that `rollscope profile --output` stored, in this or any earlier release.

    Bad lines are skipped and added to `bad_lines`. Without it, the first one raises `InputError`.
    """
    bad_lines, found = bad_lines or BadLines(strict=True), False
    for number, row in read_rows(path, bad_lines):
        if not found and not is_profile_row(row):
            raise InputError(
                f"{path} is not a profile, as it lacks avg_reward or total_samples. "
                f"Make one with `rollscope profile --output`.\nKeys found: {key_paths(row)}"
            )
        found = True
        if str(version := row.get("profile_format") or FORMAT) not in (f"{FORMAT}", f"{FORMAT}.0"):
            raise InputError(f"{path}:{number}: profile format {version!r} needs a newer rollscope.")
        try:
            yield TaskProfile.from_row(row)
        except ValidationError as error:
            problem = error.errors()[0]
            bad_lines.add(str(path), number, f"{problem['loc'][0]}: {problem['msg']}")
    if not found:
        raise InputError(f"No profile rows in {path}. {bad_lines.describe()}".strip())


class TaskChange(NamedTuple):
    """A task's mean reward and verdict in both profiles. `task` is its name in the first."""

    task: str
    before: float
    after: float
    change: float
    verdict_before: Verdict | None
    verdict_after: Verdict | None


@dataclass(frozen=True)
class Comparison:
    """`tasks` are those scored in both profiles. `summary` is what `rollscope compare --json` prints."""

    tasks: list[TaskChange]
    summary: dict[str, Any]

    def report(self, *, prefix: str = "compare", max_rows: int = MAX_TABLE_ROWS) -> Report:
        """Scalars, a histogram of the changes and the per-task table, for `Record.add`."""
        report: Report = {name: float(value) for name, value in self.summary.items() if type(value) is int}
        for name, figure in self.summary["changes"].items():
            report |= {f"{name}/{part}": figure[part] for part in ("before", "after", "change")}
        ranked = sorted(self.tasks, key=lambda task: task.change)
        rows = tuple(tuple(ranked[rank]) for rank in spread_evenly(len(ranked), max_rows))
        note = f"{len(rows):,} of {len(ranked):,} tasks, spread evenly from the worst change to the best."
        report["per_task"] = Table(TaskChange._fields, rows, note if len(rows) < len(ranked) else "")
        if histogram := Histogram.of(task.change for task in ranked):
            report["task_change"] = histogram
        return {f"{prefix}/{name}": value for name, value in report.items()}


class _Task(NamedTuple):
    id: int | str | None
    step: int | str | None
    prompt: str | None
    truth: int | str | None
    verdict: Verdict | None
    threshold: float | None
    figures: dict[str, float]


def compare_profiles(
    before: RewardProfile | StrPath, after: RewardProfile | StrPath, *, bad_lines: BadLines | None = None
) -> Comparison:
    """Pair the tasks of two profiles, or of two stored ones, by prompt or else by id; never by position."""
    first, second = _tasks_of(before, bad_lines), _tasks_of(after, bad_lines)
    # With a new system prompt or template, no prompt is the same and only the ids can tell.
    reworded = not ({task.prompt for task in first} - {None}) & {task.prompt for task in second}
    matched = _match(first, second, trust_ids=reworded)
    pairs = [(old, new) for old, new in matched if "avg_reward" in old.figures.keys() & new.figures.keys()]
    if not pairs:
        raise InputError("The two profiles have no scored task in common, by prompt or by id.")
    tasks = [_change(old, new) for old, new in pairs]
    moves = Counter((task.verdict_before, task.verdict_after) for task in tasks)
    thresholds = {task.threshold for pair in pairs for task in pair} - {None}
    names = dict.fromkeys(name for old, new in pairs for name in old.figures if name in new.figures)
    notes = []
    if len(thresholds) > 1:
        notes.append("The pass thresholds differ: only rewards are compared, and verdicts may mislead.")
        names = {"avg_reward": None}
    if reworded and any(old.prompt and new.prompt for old, new in pairs):
        notes.append("No prompt is in both profiles, so tasks are paired by id. Are they the same tasks?")
    if unscored := len(matched) - len(pairs):
        notes.append(f"Left out {counted(unscored, 'task')} with no scored rollout in one of the profiles.")
    summary = {
        "tasks": len(tasks),
        "only_before": len(first) - len(matched),
        "only_after": len(second) - len(matched),
        "improved": sum(task.change > _SAME for task in tasks),
        "worsened": sum(task.change < -_SAME for task in tasks),
        "unchanged": sum(abs(task.change) <= _SAME for task in tasks),
        "bad_lines": bad_lines.count if bad_lines else 0,
        "changes": {name: _paired(pairs, name) for name in names},
        "verdict_changes": [
            {"before": old, "after": new, "tasks": count}
            for (old, new), count in moves.most_common()
            if old and new and old != new
        ],
        "notes": notes,
    }
    return Comparison(tasks, summary)


def _tasks_of(profile: RewardProfile | StrPath, bad_lines: BadLines | None) -> list[_Task]:
    tasks = []
    for row in profile.rows() if isinstance(profile, RewardProfile) else read_profile(profile, bad_lines):
        figures = {"avg_reward": row.avg_reward, **{f"pass@{k}": value for k, value in row.pass_at_k.items()}}
        figures |= {f"maj@{k}": value for k, value in row.maj_at_k.items()}
        figures |= {f"component/{name}": value for name, value in row.avg_components.items()}
        known = {name: value for name, value in figures.items() if value is not None and np.isfinite(value)}
        task = row.fields.get(NG_INDEX) if row.profile_task is None else row.profile_task
        prompt = prompt_id(prompt_of(row.fields))
        truth = as_id(row.fields.get("gts"), "gts")
        task = task if isinstance(task, int | str) else None
        tasks.append(_Task(task, row.profile_step, prompt, truth, row.verdict, row.pass_threshold, known))
    return tasks


def _match(first: list[_Task], second: list[_Task], *, trust_ids: bool) -> list[tuple[_Task, _Task]]:
    """Prompts come first, because filtering a dataset renumbers its tasks."""
    keys: list[Callable[[_Task], Hashable]] = [
        lambda task: task.prompt,
        lambda task: None if task.truth is None else (task.prompt, task.truth, task.step),
        lambda task: None if task.id is None else (task.id, task.step, task.prompt),
        lambda task: None if task.id is None else (task.id, task.step),
    ]
    partner: dict[int, int] = {}
    for key in keys:
        olds, news = _by_unique_key(first, key), _by_unique_key(second, key)
        taken = set(partner.values())
        for value in olds.keys() & news.keys():
            old, new = olds[value], news[value]
            prompts = {first[old].prompt, second[new].prompt} - {None}
            if old not in partner and new not in taken and (trust_ids or len(prompts) < 2):
                partner[old] = new
    return [(first[old], second[new]) for old, new in sorted(partner.items())]


def _by_unique_key(tasks: list[_Task], key: Callable[[_Task], Hashable]) -> dict[Hashable, int]:
    values = list(map(key, tasks))
    counts = Counter(values)
    return {value: at for at, value in enumerate(values) if value is not None and counts[value] == 1}


def _change(old: _Task, new: _Task) -> TaskChange:
    name = str(old.prompt if old.id is None else old.id) + ("" if old.step is None else f"@{old.step}")
    before, after = old.figures["avg_reward"], new.figures["avg_reward"]
    return TaskChange(name, before, after, after - before, old.verdict, new.verdict)


def _paired(pairs: list[tuple[_Task, _Task]], name: str) -> dict[str, Any]:
    known = [(old, new) for old, new in pairs if name in old.figures and name in new.figures]
    before, after = np.array([(old.figures[name], new.figures[name]) for old, new in known]).T
    return {
        "before": float(before.mean()),
        "after": float(after.mean()),
        "change": float((after - before).mean()),
        "interval": interval_of_mean(after - before),
        "tasks": len(known),
    }
