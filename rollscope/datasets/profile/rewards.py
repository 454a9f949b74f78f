"""The reward profile of each task in rollout files."""

import math
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollscope.core.errors import InputError
from rollscope.datasets.formats.conversation import conversation_of
from rollscope.datasets.formats.prompts import prompt_of
from rollscope.datasets.formats.scan import Scanner
from rollscope.datasets.formats.values import EXAMPLE_ID, NG_INDEX, OLD_INDEX, SPARE_IDS
from rollscope.datasets.profile.curves import Curves
from rollscope.datasets.profile.estimates import majority_chance, pass_chances
from rollscope.datasets.profile.figures import figures_report, finite, telling_cut_offs
from rollscope.datasets.profile.grouping import Grouping, in_task_order
from rollscope.datasets.profile.report import (
    MAX_TABLE_ROWS,
    Report,
    TaskSummary,
    prefixed,
    report_tasks,
    spread_evenly,
)
from rollscope.datasets.profile.schema import ProfileConfig, TaskFilter, TaskProfile, without_profile
from rollscope.datasets.profile.summary import breakdown_table, summarise
from rollscope.datasets.profile.tally import MOST_COMPONENTS
from rollscope.datasets.profile.verdicts import VERDICTS
from rollscope.datasets.read.files import StrPath, as_paths
from rollscope.datasets.read.lines import Progress
from rollscope.datasets.read.output import check_output, encode_row, write_lines
from rollscope.datasets.read.rows import Row

# What describes the task in a rollout. Its other fields may be the outcome of that one rollout.
_TASK_FIELDS = (
    NG_INDEX, OLD_INDEX, EXAMPLE_ID, *SPARE_IDS, "responses_create_params", "agent_ref",
    "prompt", "answer", "info", "task", "input", "gts", "step",
)  # fmt: skip
_LOSSES = ("orphans", "tasks_without_rollouts", "duplicates", "bad_lines")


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
    grouping = Grouping(config or ProfileConfig(), tasks_path, progress, with_checksums=len(paths) > 1)
    scanner = Scanner(grouping.keys, grouping.bad_lines)
    for path, batch in scanner.scan(paths, workers=workers, progress=progress):
        grouping.add(path, batch)
    grouping.check_usable(paths)
    return RewardProfile(grouping, paths + ([tasks_path] if tasks_path else []))


class RewardProfile:
    """The result of `profile_rewards`. Tasks' own fields stay in their files until rows are asked for.

    Attributes:
        summary: The overall figures, as `rollscope profile --json` prints them.
        config: The settings used.
        bad_lines: The lines that were skipped.
    """

    def __init__(self, grouping: Grouping, inputs: list[str]) -> None:
        self.config, self.bad_lines = grouping.config, grouping.bad_lines
        self._grouping, self._tasks = grouping, grouping.tasks
        self._inputs = [path if path == "-" else os.path.realpath(path) for path in inputs]
        self._tally = tally = grouping.by_task()
        self._mean, self._std = tally.mean(), tally.std()
        self._rules, self._telling_cut_offs = grouping.rules, telling_cut_offs(tally)
        self._components = {name: tally.component(name) for name in tally.components[:MOST_COMPONENTS]}
        self._verdicts, self._has_answers = tally.verdicts(self._rules), tally.has_answers
        self.summary: dict[str, Any] = summarise(grouping, tally)

    def rows(self, keep: TaskFilter | None = None) -> Iterator[TaskProfile]:
        """Yield a row for each task that has rollouts and passes the filter, in the task file's order."""
        return map(self._row, self._select(keep))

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
        ranked = np.argsort(self._mean, kind="stable")
        for number, rank in enumerate(spread_evenly(len(ranked), transcripts)):
            extra[f"transcript/{number}"] = self._transcript(ranked[rank])
        verdicts = self._verdicts[self._order]
        shared = report_tasks(self._summaries(), prefix=prefix, max_rows=max_rows, verdicts=verdicts)
        return shared | prefixed(prefix, extra)

    def curves(self, *, prefix: str = "profile", max_rows: int = MAX_TABLE_ROWS) -> list[tuple[int, Report]]:
        """List each training step with its figures, for `Record.add`, or none if rollouts have no steps."""
        curves, grouping = Curves(), self._grouping
        points = [
            (
                step,
                prefixed(prefix, curves.point(step, grouping.outcomes(grouping.of_step[step]), self._rules)),
            )
            for step in grouping.steps()
        ]
        if points:
            points[-1][1].update(prefixed(prefix, curves.tables(max_rows)))
        return points

    @cached_property
    def _order(self) -> list[int]:
        return in_task_order(self._tasks)

    def _select(self, keep: TaskFilter | None) -> list[int]:
        kept = np.ones(len(self._tally), bool)
        if keep and keep.only:
            by_passing = {"always_passes", "always_fails"} & set(keep.only)
            if self._rules.threshold is None and by_passing:
                raise InputError("Nothing says which reward passes, so these verdicts need --pass-threshold.")
            kept &= np.isin(self._verdicts, [VERDICTS.index(verdict) for verdict in keep.only])
        if keep and keep.has_band:
            if self._rules.threshold is None:
                raise InputError(
                    "Nothing says which reward passes, so a pass-rate band needs --pass-threshold."
                )
            rates = self._tally.ratio("passes", "scored")
            kept &= (keep.band[0] <= rates) & (rates <= keep.band[1])
        return [task for task in self._order if kept[task]]

    def _summaries(self) -> Iterator[TaskSummary]:
        tally, judged = self._tally, self._rules.threshold is not None
        for task in self._order:
            yield TaskSummary(
                self._tasks[task].label,
                int(tally["scored"][task]),
                self._mean[task],
                self._std[task],
                tally["min"][task],
                tally["max"][task],
                int(tally["passes"][task]) if judged else None,
            )

    def _row(self, number: int) -> TaskProfile:
        task, tally = self._tasks[number], self._tally.entry(number)
        rollouts, scored, passes = int(tally["rollouts"]), int(tally["scored"]), int(tally["passes"])
        row: Row = {
            "fields": self._own_fields(number),
            "profile_task": task.id,
            "verdict": VERDICTS[self._verdicts[number]],
            "avg_reward": finite(self._mean[number]),
            "std_reward": finite(self._std[number]),
            "min_reward": finite(tally["min"]),
            "max_reward": finite(tally["max"]),
            "total_samples": scored,
            "unscored_samples": rollouts - int(tally["graded"]),
            "cut_off_samples": None,
            "cut_off_rate": None,
            "avg_components": {
                name: means[number] for name, means in self._components.items() if not np.isnan(means[number])
            },
        }
        if telling := self._telling_cut_offs[number]:
            row |= {"cut_off_samples": int(tally["cut_off"]), "cut_off_rate": tally["cut_off"] / telling}
        if task.step is not None:
            row["profile_step"] = task.step
        if (threshold := self.config.pass_threshold) is not None:
            row["pass_rate"] = passes / scored if scored else None
            row |= {"pass_rate_total": scored, "pass_rate_passed": passes, "pass_threshold": threshold}
        ks = [] if self._rules.threshold is None else self._rules.ks
        chances = {k: pass_chances(scored, passes, k) for k in ks if k <= scored}
        row["pass_at_k"] = {k: any_pass for k, (any_pass, _) in chances.items()}
        row["pass_all_k"] = {k: all_pass for k, (_, all_pass) in chances.items()}
        if self._has_answers and (votes := tally["votes"]):
            row["maj_at_k"] = {k: majority_chance(votes, scored, k) for k in chances if k > 1}
        if tally["with_input_tokens"]:
            row["avg_input_tokens"] = tally["input_tokens"] / tally["with_input_tokens"]
        if tally["with_output_tokens"]:
            row["avg_output_tokens"] = tally["output_tokens"] / tally["with_output_tokens"]
            row["longest_output_tokens"] = math.ceil(tally["longest"])
        return TaskProfile.model_validate(row)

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
        return self._grouping.first_rollouts.row(self._grouping.first_origin_of_task[task])

    def _transcript(self, task: int) -> str:
        verdict, label = VERDICTS[self._verdicts[task]], self._tasks[task].label
        heading = f"Task {label} ({verdict}, mean reward {self._mean[task]:.3g}), first rollout"
        return f"{heading}\n\n{conversation_of(self._first_rollout(task)).as_text()}"
