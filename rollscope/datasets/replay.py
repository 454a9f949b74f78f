"""Replay rollout files as the training run that wrote them, for its diagnosis."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from rollscope.core.records import Record
from rollscope.datasets.config import ProfileConfig
from rollscope.datasets.formats.batch import component_columns
from rollscope.datasets.formats.reader import RolloutReader
from rollscope.datasets.formats.scan import Scanner
from rollscope.datasets.profile.curves import Curves
from rollscope.datasets.profile.grouping import Grouping, Task
from rollscope.datasets.profile.notes import check_usable, notes_on
from rollscope.datasets.profile.report import prefixed
from rollscope.datasets.read.files import StrPath, as_paths
from rollscope.datasets.read.rows import BadLines
from rollscope.diagnosis.findings.history import Histories
from rollscope.diagnosis.grpo.step import Step
from rollscope.diagnosis.grpo.watch import Watch

_PREFIX = "profile"

_Rollout = tuple[Task, np.void, dict[str, float] | None]
"""Its task, its row of a batch's numbers, and its components."""


def replay_files(
    paths: StrPath | Iterable[StrPath], config: ProfileConfig, viewer: str
) -> tuple[Histories, list[str], BadLines]:
    """Give the history that `LiveProfile` would have logged, with notes and bad lines from the reading.

    Rollouts without steps are one step. `viewer` is the command that findings point to.
    """
    files, grouping, of_step = as_paths(paths), Grouping(config), defaultdict[object, list[_Rollout]](list)
    reader = RolloutReader(config, with_checksums=len(files) > 1, with_completions=True)
    for path, batch in Scanner(reader, grouping.bad_lines, workers=None).scan(files):
        if np.isnan(batch.numbers["output_tokens"]).all():  # as with verl and TRL
            batch.numbers["output_tokens"] = batch.numbers["completion_bytes"]
        for number, row, parts in zip(
            grouping.add(path, batch), batch.numbers, batch.components, strict=True
        ):
            if number >= 0:
                of_step[grouping.tasks[number].step].append((grouping.tasks[number], row, parts))
    check_usable(grouping, files)
    histories, curves, watch = Histories(), Curves(), Watch(_PREFIX, viewer)
    steps: list[int | None] = [*grouping.steps()] or [None]
    for step in steps:
        rollouts = [each for own in of_step.values() for each in own] if step is None else of_step.pop(step)
        record = Record(step or 0).add(prefixed(_PREFIX, curves.point(step or 0, grouping.outcomes(step))))
        watch.observe(_step(record.step, rollouts), record)
        histories.add(record)
    histories.add(Record(record.step).add(prefixed(_PREFIX, {**watch.examples()})))
    return histories, notes_on(grouping), grouping.bad_lines


def _step(number: int, rollouts: list[_Rollout]) -> Step:
    tasks, rows, components = zip(*rollouts, strict=True)
    groups, numbers = {task: at for at, task in enumerate(dict.fromkeys(tasks))}, np.array(list(rows))
    advantages, completions = numbers["advantage"], numbers["completion_checksum"]
    return Step(
        number,
        [str(task.label) for task in groups],
        np.array([groups[task] for task in tasks]),
        numbers["reward"],
        numbers["output_tokens"],
        numbers["cut_off"],
        component_columns(components),
        None if np.isnan(advantages).all() else advantages,
        None if np.isnan(completions).all() else completions,
    )
