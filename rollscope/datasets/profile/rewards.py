"""Profile the rewards of each task in rollout files, and give the result to files and trackers."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.host.delivery import Delivery
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Record, Table
from rollscope.datasets.config import ProfileConfig
from rollscope.datasets.formats.batch import Floats, Indices
from rollscope.datasets.formats.conversation import conversation_of
from rollscope.datasets.formats.prompts import prompt_of
from rollscope.datasets.formats.reader import RolloutReader
from rollscope.datasets.formats.scan import Scanner
from rollscope.datasets.formats.values import INDEXES, SPARE_IDS
from rollscope.datasets.profile.curves import Curves
from rollscope.datasets.profile.figures import Figures, chances_of, components_of, figures_report, finite
from rollscope.datasets.profile.grouping import Grouping
from rollscope.datasets.profile.notes import check_usable
from rollscope.datasets.profile.report import (
    MAX_TABLE_ROWS,
    Report,
    TaskSummary,
    prefixed,
    report_tasks,
    spread_evenly,
)
from rollscope.datasets.profile.schema import BY_K, TaskFilter, TaskProfile, without_profile
from rollscope.datasets.profile.summary import breakdown_table, summarise
from rollscope.datasets.profile.tally import ratio
from rollscope.datasets.profile.verdicts import VERDICTS
from rollscope.datasets.read.files import StrPath, as_paths
from rollscope.datasets.read.lines import Progress
from rollscope.datasets.read.output import check_output, encode_row, write_lines
from rollscope.datasets.read.rows import Row

# What describes the task in a rollout. Its other fields may be the outcome of that one rollout.
_TASK_FIELDS = (
    *INDEXES, *SPARE_IDS, "responses_create_params", "agent_ref",
    "prompt", "answer", "info", "task", "input", "gts", "step",
)  # fmt: skip
_LOSSES = ("orphans", "tasks_without_rollouts", "duplicates", "bad_lines")
_Key = TypeVar("_Key")


def profile_rewards(
    rollouts: StrPath | Iterable[StrPath],
    tasks: StrPath | None = None,
    config: ProfileConfig | None = None,
    *,
    workers: int | None = None,
    progress: Progress | None = None,
) -> "RewardProfile":
    """Read rollout files once, and profile each task's rewards.

    Example:
        profile = profile_rewards("rollouts.jsonl", "tasks.jsonl", ProfileConfig(k=(1, 4)))
        profile.summary["pass@4"]
        profile.write_subset("mixed.jsonl")

    Args:
        rollouts: One file, several shards or a folder of them; `-` is standard input.
        tasks: The task file. Without it, tasks are known only through their rollouts.
        config: How to read and judge.
        workers: Processes for large files. By default all cores where forking is safe, otherwise one.
            With more, a script needs the `if __name__ == "__main__":` guard.
        progress: Called with each number of bytes read.
    """
    paths, tasks_path = as_paths(rollouts), None if tasks is None else os.fspath(tasks)
    if tasks_path == "-" and "-" in paths:
        raise InputError("Standard input can carry the rollouts or the tasks, not both.")
    paths = [path for path in paths if not tasks_path or Path(path) != Path(tasks_path)] or paths
    grouping = Grouping(config or ProfileConfig(), tasks_path, progress)
    reader = RolloutReader(grouping.config, with_checksums=len(paths) > 1)
    for path, batch in Scanner(reader, grouping.bad_lines, workers).scan(paths, progress):
        grouping.add(path, batch)
    check_usable(grouping, paths)
    return RewardProfile(grouping, paths + ([tasks_path] if tasks_path else []))


class RewardProfile:
    """Holds the result of `profile_rewards`. Tasks' own fields stay in their files until rows are asked for.

    Attributes:
        summary: The overall figures, as `rollscope profile --json` prints them.
        config: The settings used.
        bad_lines: The lines that were skipped.
    """

    def __init__(self, grouping: Grouping, inputs: list[str]) -> None:
        self.config, self.bad_lines = grouping.config, grouping.bad_lines
        self._grouping, self._tasks = grouping, grouping.tasks
        self._inputs = [path if path == "-" else os.path.realpath(path) for path in inputs]
        self._tally, self._rules = grouping.by_task(), grouping.rules
        self._verdicts = self._tally.verdicts(self._rules)
        self.summary: Figures = summarise(grouping, self._tally)

    def rows(self, keep: TaskFilter | None = None) -> Iterator[TaskProfile]:
        """Yield a row for each task that has rollouts and passes the filter, in the task file's order."""
        return self._rows(self._select(keep))

    def write(self, path: StrPath, keep: TaskFilter | None = None) -> int:
        """Store the rows as JSONL, or as Parquet if the name says so, and return how many there are."""
        check_output(path, self._inputs)
        return write_lines(path, (encode_row(row.to_row()) for row in self.rows(keep)))

    def write_subset(self, path: StrPath, keep: TaskFilter | None = None) -> int:
        """Copy the chosen rows of the task file unchanged, by default the mixed tasks, and count them."""
        if (task_file := self._grouping.task_file) is None:
            raise InputError("A subset needs the task file (--tasks): rollouts lack some of a task's fields.")
        check_output(path, self._inputs)
        rows = [self._tasks[task].row for task in self._select(keep or TaskFilter(only=("mixed",)))]
        return task_file.write_subset(path, (row for row in dict.fromkeys(rows) if row is not None))

    def report(
        self, *, prefix: str = "profile", max_rows: int = MAX_TABLE_ROWS, transcripts: int = 0
    ) -> Report:
        """Give scalars, histograms and the per-task table, for `Record.add`.

        No text of a task or rollout is included, unless `transcripts` asks for that many samples.
        """
        summary = self.summary
        extra = figures_report(summary) | {name: float(summary[name]) for name in _LOSSES}
        if histogram := self._grouping.rewards.histogram():
            extra["rollout_reward"] = histogram
        if len(summary["breakdown"]) > 1:
            extra["breakdown"] = breakdown_table(summary, max_rows)
        tally, order = self._tally, self._order
        means = tally.mean()
        ranked = np.argsort(means, kind="stable")
        for number, task in enumerate(ranked[spread_evenly(len(ranked), transcripts)]):
            label, verdict = self._tasks[task].label, VERDICTS[self._verdicts[task]]
            heading = f"Task {label} ({verdict}, mean reward {means[task]:.3g}), first rollout"
            text = conversation_of(self._first_rollout(task)).as_text()
            extra[f"transcript/{number}"] = f"{heading}\n\n{text}"
        columns = [tally["scored"], means, tally.std(), tally["min"], tally["max"]]
        columns += [] if self._rules.threshold is None else [tally["passes"]]
        labels = (self._tasks[task].label for task in order)
        summaries = map(TaskSummary, labels, *(column[order] for column in columns))
        shared = report_tasks(summaries, prefix=prefix, max_rows=max_rows, verdicts=self._verdicts[order])
        return shared | prefixed(prefix, extra)

    def curves(self, *, prefix: str = "profile", max_rows: int = MAX_TABLE_ROWS) -> list[tuple[int, Report]]:
        """List each training step with its figures, for `Record.add`, or none if rollouts have no steps."""
        curves, grouping = Curves(), self._grouping
        points = [(step, curves.point(step, grouping.outcomes(step))) for step in grouping.steps()]
        if points:
            points[-1][1].update(curves.tables(max_rows))
        return [(step, prefixed(prefix, report)) for step, report in points]

    @cached_property
    def _order(self) -> Indices:
        return self._grouping.order()

    def _select(self, keep: TaskFilter | None) -> list[int]:
        keep, kept = keep or TaskFilter(), np.ones(len(self._tally), bool)
        if self._rules.threshold is None and (
            keep.has_band or {"always_passes", "always_fails"} & {*keep.only}
        ):
            asked = "a pass-rate band needs" if keep.has_band else "these verdicts need"
            raise InputError(f"Nothing says which reward passes, so {asked} --pass-threshold.")
        if keep.only:
            kept &= np.isin(self._verdicts, [VERDICTS.index(verdict) for verdict in keep.only])
        if keep.has_band:
            kept &= (keep.band[0] <= self._tally.pass_rate()) & (self._tally.pass_rate() <= keep.band[1])
        return self._order[kept[self._order]].tolist()

    def _rows(self, numbers: list[int]) -> Iterator[TaskProfile]:
        tally, endings = self._tally, self._tally.with_ending()
        figures = {
            "avg_reward": tally.mean(),
            "std_reward": tally.std(),
            "min_reward": tally["min"],
            "max_reward": tally["max"],
            "total_samples": tally["scored"],
            "unscored_samples": tally["rollouts"] - tally["graded"],
            "cut_off_samples": np.where(endings, tally["cut_off"], np.nan),
            "cut_off_rate": ratio(tally["cut_off"], endings),
        }
        if (threshold := self.config.pass_threshold) is not None:
            figures |= {"pass_rate": tally.pass_rate(), "pass_threshold": np.full(len(tally), threshold)}
            figures |= {"pass_rate_total": tally["scored"], "pass_rate_passed": tally["passes"]}
        tokens = {f"avg_{name}": tally.average(name) for name in ("input_tokens", "output_tokens")}
        chances = chances_of(tally, self._rules)
        nested = {name: {k: c for (kind, k), c in chances.items() if kind == of} for of, name in BY_K.items()}
        components = components_of(tally)
        for number in numbers:
            task, longest = self._tasks[number], tally["longest"].item(number)
            yield TaskProfile.model_validate(
                {"fields": self._own_fields(number), "verdict": VERDICTS[self._verdicts[number]]}
                | {"profile_task": task.id, **({} if task.step is None else {"profile_step": task.step})}
                | {name: finite(column.item(number)) for name, column in figures.items()}
                | {name: _known(columns, number) for name, columns in nested.items()}
                | {"avg_components": _known(components, number), **_known(tokens, number)}
                | ({"longest_output_tokens": math.ceil(longest)} if longest >= 0 else {})
            )

    def _own_fields(self, number: int) -> Row:
        task_file, row = self._grouping.task_file, self._tasks[number].row
        if task_file and row is not None:
            return without_profile(task_file.rows.row(row))
        key = self.config.task_key or ""
        wanted = {*_TASK_FIELDS, key, key.partition(".")[0]}
        rollout = self._first_rollout(number)
        own = {name: value for name, value in rollout.items() if name in wanted}
        if not prompt_of(own) and (prompt := prompt_of(rollout, self._tasks[number].id)):
            own["prompt"] = prompt  # it was among the rollout's messages
        return own

    def _first_rollout(self, task: int) -> Row:
        return self._grouping.origins.first_rollouts.row(self._grouping.first_origins[task])


def log_profile(
    profile: RewardProfile,
    loggers: Iterable[Logger],
    *,
    step: int = 0,
    max_rows: int = MAX_TABLE_ROWS,
    transcripts: int = 0,
) -> None:
    """Start the loggers, write `profile.report(...)` to them as a run of its own, and close them.

    To put a profile in a training run, use `DatasetProfileCallback` instead.
    """
    report = profile.report(max_rows=max_rows, transcripts=transcripts)
    with Delivery(loggers, RunInfo(config=profile.config.model_dump(mode="json"))) as delivery:
        delivery.send(Record(step).add(report))


def send_curves(profile: RewardProfile, delivery: Delivery, *, after: int = -1, transcripts: int = 0) -> None:
    """Send the steps past `after`. What only the whole profile has, such as its tables, goes with the last.

    A profile without steps is one point.
    """
    whole, points = profile.report(transcripts=transcripts), profile.curves()
    for step, report in points[:-1]:
        if step > after:
            delivery.send(Record(step).add(report))
    step, last = points[-1] if points else (max(after, 0), whole)
    on_curves = {key for _, report in points for key in report}
    # The interval of a pooled figure is not that of its last step.
    rest = {key: value for key, value in whole.items() if re.sub("_(low|high)$", "", key) not in on_curves}
    values = last | rest if step > after else rest | {k: v for k, v in last.items() if isinstance(v, Table)}
    delivery.send(Record(step).add(values))


def _known(columns: Mapping[_Key, Floats], task: int) -> dict[_Key, float]:
    return {key: value for key, column in columns.items() if not math.isnan(value := column.item(task))}
