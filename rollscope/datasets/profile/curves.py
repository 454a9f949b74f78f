"""Figures step by step, and which tasks the steps have solved. Files and live training share this."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from rollscope.core.records import Histogram, Table
from rollscope.datasets.formats.batch import TaskId
from rollscope.datasets.profile.figures import figures_of, figures_report
from rollscope.datasets.profile.grouping import Grouping
from rollscope.datasets.profile.report import MAX_TABLE_ROWS, Report, pass_rate_report, prefixed
from rollscope.datasets.profile.tally import Tally
from rollscope.datasets.profile.verdicts import Rules


@dataclass(slots=True)
class _History:
    """`since` is the step from which the task has been, or has not been, solved."""

    since: int
    solved: bool
    visits: int = 0
    has_failed: bool = False
    has_passed: bool = False


class Curves:
    """Takes one step after another.

    A task is solved at a step where all its scored rollouts pass. It has become solved if an earlier step had
    a failure. It stays unsolved if it has come up at two steps or more, and no rollout has ever passed.
    """

    def __init__(self) -> None:
        self._histories: dict[TaskId, _History] = {}
        self.solved: dict[TaskId, int] = {}
        self.unsolved: dict[TaskId, int] = {}

    def point(self, step: int, ids: Sequence[TaskId], tasks: Tally, rules: Rules) -> Report:
        """The step's figures, without a prefix. `ids` name the entries of `tasks`."""
        report = figures_report(figures_of(tasks, rules))
        if histogram := Histogram.of(tasks.mean()):
            report["task_reward"] = histogram
        if rules.threshold is not None:
            report |= pass_rate_report(tasks.ratio("passes", "scored")[tasks["scored"] > 0].tolist())
        return report | self.advance(step, ids, tasks, rules)

    def advance(self, step: int, ids: Sequence[TaskId], tasks: Tally, rules: Rules) -> Report:
        """Take in the step's outcomes, and count the tasks that are solved and unsolved."""
        if rules.threshold is None:
            self.solved, self.unsolved, self._histories = {}, {}, {}
            return {}
        outcomes = zip(ids, tasks["scored"].tolist(), tasks["passes"].tolist(), strict=True)
        changes = [self._visit(task, step, passed > 0, passed == n) for task, n, passed in outcomes if n]
        return {
            "progress/newly_solved": float(changes.count(1)),
            "progress/no_longer_solved": float(changes.count(-1)),
            "progress/solved": float(len(self.solved)),
            "progress/unsolved": float(len(self.unsolved)),
        }

    def tables(self, max_rows: int = MAX_TABLE_ROWS) -> Report:
        """The tasks most lately solved, and those that have failed most often, if there are any."""
        histories = self._histories
        solved = sorted(self.solved, key=lambda task: -histories[task].since)
        unsolved = sorted(self.unsolved, key=lambda task: -histories[task].visits)
        in_turn: Iterable[TaskId | None] = (task for pair in zip_longest(solved, unsolved) for task in pair)
        listed = [task for task in in_turn if task is not None]
        rows = tuple(
            (str(task), "solved" if task in self.solved else "unsolved", past.since, past.visits)
            for task in sorted(listed[:max_rows], key=lambda task: task in self.unsolved)
            for past in [histories[task]]
        )
        note = f"{len(rows):,} of {len(listed):,} tasks." if len(rows) < len(listed) else ""
        return (
            {"progress/tasks": Table(("task", "state", "since_step", "visits"), rows, note)} if rows else {}
        )

    def _visit(self, task: TaskId, step: int, any_passed: bool, solved: bool) -> int:
        """1 if the task has just become solved, and -1 if it has just ceased to be."""
        past = self._histories.setdefault(task, _History(step, solved))
        if change := solved - past.solved:
            past.since, past.solved = step, solved
        past.visits += 1
        past.has_failed |= not solved
        past.has_passed |= any_passed
        if solved and past.has_failed:
            self.solved[task] = past.since
        else:
            self.solved.pop(task, None)
        if past.visits > 1 and not past.has_passed:
            self.unsolved[task] = past.visits
        else:
            self.unsolved.pop(task, None)
        return change


def points_of(
    grouping: Grouping,
    steps: Mapping[int, Sequence[int]],
    *,
    since: int = 0,
    prefix: str = "profile",
    curves: Curves | None = None,
) -> Iterator[tuple[int, Report]]:
    """The figures of each step from `since` on, given the numbers of its tasks."""
    curves, rules, tasks, by_task = curves or Curves(), grouping.rules, grouping.tasks(), grouping.by_task()
    for step, numbers in steps.items():
        outcomes = step, [tasks[number].id for number in numbers], by_task.take(np.array(numbers)), rules
        if step < since:
            curves.advance(*outcomes)
        else:
            yield step, prefixed(prefix, curves.point(*outcomes))
