"""Give figures step by step, and track which tasks are solved. Files and live training share this."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice, zip_longest
from typing import NamedTuple

from rollscope.core.records import Histogram, Table
from rollscope.datasets.config import Rules
from rollscope.datasets.formats.batch import TaskId
from rollscope.datasets.profile.figures import figures_of, figures_report
from rollscope.datasets.profile.report import MAX_TABLE_ROWS, Report, pass_rate_report
from rollscope.datasets.profile.tally import Tally

MOST_SOURCES = 32

_OF_EACH_SOURCE = ("rollouts", "reward/", "component/", "no_signal_rate", "cut_off_rate", "avg_output_tokens")


class Outcomes(NamedTuple):
    """Holds the groups of one step: each one's task, their tally, and that of each env or data source."""

    ids: Sequence[TaskId]
    tally: Tally
    sources: Mapping[str, Tally]
    rules: Rules


class _History(NamedTuple):
    """`since` is the step from which the task has been, or has not been, solved."""

    since: int
    solved: bool
    visits: int = 0
    has_failed: bool = False
    has_passed: bool = False


class Curves:
    """Takes one step after another, or the latest one again.

    A task is solved at a step where all its scored rollouts pass. It has become solved if an earlier step had
    a failure. It stays unsolved if it has come up at two steps or more, and no rollout has ever passed.
    """

    def __init__(self) -> None:
        self.step = -1
        self.solved: dict[TaskId, int] = {}
        self.unsolved: dict[TaskId, int] = {}
        self._histories: dict[TaskId, _History] = {}
        self._before_step: dict[TaskId, _History] = {}

    def point(self, step: int, outcomes: Outcomes) -> Report:
        """Give the step's figures, without a prefix."""
        ids, tasks, sources, rules = outcomes
        report = figures_report(figures_of(tasks, rules))
        for source, tally in islice(sources.items(), MOST_SOURCES):
            for key, value in figures_report(figures_of(tally, rules)).items():
                if key.startswith(_OF_EACH_SOURCE) or key.removeprefix("pass@").isdecimal():
                    report[f"source/{source}/{key}"] = value
        if histogram := Histogram.of(tasks.mean()):
            report["task_reward"] = histogram
        if step != self.step:
            self.step, self._before_step = step, {}
        if rules.threshold is None:
            self.solved, self.unsolved, self._histories = {}, {}, {}
            return report
        rates, of_task = tasks.pass_rate(), defaultdict(list)  # a task may have several groups
        for task, rate in zip(ids, rates.tolist(), strict=True):
            if rate >= 0:
                of_task[task].append(rate)
        changes = [self._visit(task, max(own) > 0, min(own) == 1) for task, own in of_task.items()]
        report |= pass_rate_report(rates[rates >= 0].tolist())
        return report | {
            "progress/newly_solved": float(changes.count(1)),
            "progress/no_longer_solved": float(changes.count(-1)),
            "progress/solved": float(len(self.solved)),
            "progress/unsolved": float(len(self.unsolved)),
        }

    def tables(self, max_rows: int = MAX_TABLE_ROWS) -> Report:
        """List the tasks most lately solved, and those that have failed most often, if there are any."""
        past = self._histories
        solved = [(str(task), "solved", past[task].since, past[task].visits) for task in self.solved]
        unsolved = [(str(task), "unsolved", past[task].since, past[task].visits) for task in self.unsolved]
        in_turn = zip_longest(
            sorted(solved, key=lambda row: -row[2]), sorted(unsolved, key=lambda row: -row[3])
        )
        listed = [row for pair in in_turn for row in pair if row]
        rows = tuple(sorted(listed[:max_rows], key=lambda row: row[1]))
        note = f"{len(rows):,} of {len(listed):,} tasks." if len(rows) < len(listed) else ""
        table = Table(("task", "state", "since_step", "visits"), rows, note)
        return {"progress/tasks": table} if rows else {}

    def _visit(self, task: TaskId, any_passed: bool, solved: bool) -> int:
        """Return 1 if the task has just become solved, and -1 if it has just ceased to be."""
        before = self._before_step.setdefault(task, self._histories.get(task) or _History(self.step, solved))
        change = solved - before.solved if before.visits else 0
        past = self._histories[task] = _History(
            self.step if change else before.since,
            solved,
            before.visits + 1,
            before.has_failed or not solved,
            before.has_passed or any_passed,
        )
        if solved and past.has_failed:
            self.solved[task] = past.since
        else:
            self.solved.pop(task, None)
        if past.visits > 1 and not past.has_passed:
            self.unsolved[task] = past.visits
        else:
            self.unsolved.pop(task, None)
        return change
