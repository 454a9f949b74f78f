"""Compare two profiles task by task."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.records import Histogram, Table
from rollscope.core.wording import counted
from rollscope.datasets.config import ProfileConfig
from rollscope.datasets.formats.conversation import question_in
from rollscope.datasets.formats.prompts import prompt_id, prompt_of
from rollscope.datasets.formats.values import NG_INDEX, as_id
from rollscope.datasets.profile.estimates import interval_of_mean
from rollscope.datasets.profile.figures import Figures
from rollscope.datasets.profile.report import MAX_TABLE_ROWS, Report, spread_evenly
from rollscope.datasets.profile.rewards import RewardProfile, profile_rewards
from rollscope.datasets.profile.schema import TaskProfile, is_profile_row, read_profile
from rollscope.datasets.profile.verdicts import Verdict
from rollscope.datasets.read.files import StrPath, is_regular
from rollscope.datasets.read.rows import BadLines, read_rows

_MOST_LETTERS = 2000
_SAME = 1e-12  # the order of a sum may move a mean this much


class TaskChange(NamedTuple):
    """Holds a task's mean reward and verdict in both profiles. `task` is its name in the first."""

    task: str
    before: float
    after: float
    change: float
    verdict_before: Verdict | None
    verdict_after: Verdict | None
    prompt: str = ""


@dataclass(frozen=True)
class Comparison:
    """Holds the `tasks` scored in both profiles, and the `summary` that `rollscope compare --json` prints."""

    tasks: list[TaskChange]
    summary: Figures

    def report(self, *, prefix: str = "compare", max_rows: int = MAX_TABLE_ROWS) -> Report:
        """Give scalars, a histogram of the changes and a table without prompts, for `Record.add`."""
        report: Report = {name: float(value) for name, value in self.summary.items() if type(value) is int}
        for name, figure in self.summary["changes"].items():
            report |= {f"{name}/{part}": figure[part] for part in ("before", "after", "change")}
        ranked = sorted(self.tasks, key=lambda task: task.change)
        rows = tuple(ranked[rank][:-1] for rank in spread_evenly(len(ranked), max_rows))
        note = f"{len(rows):,} of {len(ranked):,} tasks, spread evenly from the worst change to the best."
        report["per_task"] = Table(TaskChange._fields[:-1], rows, note if len(rows) < len(ranked) else "")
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
    text: str


def compare_profiles(
    before: RewardProfile | StrPath,
    after: RewardProfile | StrPath,
    *,
    config: ProfileConfig | None = None,
    bad_lines: BadLines | None = None,
) -> Comparison:
    """Pair the tasks of two profiles by prompt, or else by id, and never by position.

    A path names a stored profile, or rollouts to profile with `config`.
    """
    notes: list[str] = []
    first, second = ([*map(_task, _rows(given, config, bad_lines, notes))] for given in (before, after))
    # With a new system prompt or template, no prompt is the same and only the ids can tell.
    reworded = not ({task.prompt for task in first} - {None}) & {task.prompt for task in second}
    matched = _match(first, second, trust_ids=reworded)
    pairs = [(old, new) for old, new in matched if "avg_reward" in old.figures.keys() & new.figures.keys()]
    if not pairs:
        problem = "The two profiles have no scored task in common, by prompt or by id."
        raise InputError("\n".join(dict.fromkeys([problem, *notes])))
    tasks = [_change(old, new) for old, new in pairs]
    moves = Counter((task.verdict_before, task.verdict_after) for task in tasks)
    thresholds = {task.threshold for pair in pairs for task in pair} - {None}
    names = dict.fromkeys(name for old, new in pairs for name in old.figures if name in new.figures)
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
        "notes": list(dict.fromkeys(notes)),
    }
    return Comparison(tasks, summary)


def _rows(
    given: RewardProfile | StrPath, config: ProfileConfig | None, bad_lines: BadLines | None, notes: list[str]
) -> Iterator[TaskProfile]:
    if isinstance(given, RewardProfile):
        return given.rows()
    # Standard input can be read only once, and is taken for a profile.
    first = next(read_rows(given, BadLines()), None) if is_regular(os.fspath(given)) else None
    if not Path(given).is_dir() and (first is None or is_profile_row(first[1])):
        return read_profile(given, bad_lines)
    strict = bad_lines is None or bad_lines.strict
    profile = profile_rewards(given, config=(config or ProfileConfig()).model_copy(update={"strict": strict}))
    notes += profile.summary["notes"]
    if bad_lines:
        bad_lines.count += profile.bad_lines.count
        bad_lines.examples += profile.bad_lines.examples
    return profile.rows()


def _task(row: TaskProfile) -> _Task:
    figures = {"avg_reward": row.avg_reward, **{f"pass@{k}": value for k, value in row.pass_at_k.items()}}
    figures |= {f"maj@{k}": value for k, value in row.maj_at_k.items()}
    figures |= {f"component/{name}": value for name, value in row.avg_components.items()}
    known = {name: value for name, value in figures.items() if value is not None and np.isfinite(value)}
    index = row.fields.get(NG_INDEX) if row.profile_task is None else row.profile_task
    name, truth = index if isinstance(index, int | str) else None, as_id(row.fields.get("gts"), "gts")
    prompt = prompt_of(row.fields)
    text = question_in(prompt)[-_MOST_LETTERS:]
    return _Task(
        name, row.profile_step, prompt_id(prompt), truth, row.verdict, row.pass_threshold, known, text
    )


def _match(first: list[_Task], second: list[_Task], *, trust_ids: bool) -> list[tuple[_Task, _Task]]:
    """Pair tasks by prompt first, because filtering a dataset renumbers its tasks."""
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
    return TaskChange(name, before, after, after - before, old.verdict, new.verdict, old.text or new.text)


def _paired(pairs: list[tuple[_Task, _Task]], name: str) -> Figures:
    known = [(old, new) for old, new in pairs if name in old.figures and name in new.figures]
    before, after = np.array([(old.figures[name], new.figures[name]) for old, new in known]).T
    return {
        "before": float(before.mean()),
        "after": float(after.mean()),
        "change": float((after - before).mean()),
        "interval": interval_of_mean(after - before),
        "tasks": len(known),
    }
