"""Replay rollout files as the training run that wrote them, for its diagnosis."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from rollscope.core.records import Record
from rollscope.datasets.formats.batch import Batch, Extra, TaskId
from rollscope.datasets.formats.scan import Scanner
from rollscope.datasets.profile.curves import Curves
from rollscope.datasets.profile.grouping import Grouping
from rollscope.datasets.profile.notes import notes_on
from rollscope.datasets.profile.report import prefixed
from rollscope.datasets.profile.schema import ProfileConfig
from rollscope.datasets.profile.tally import Floats
from rollscope.datasets.read.files import StrPath, as_paths
from rollscope.datasets.read.rows import BadLines
from rollscope.diagnosis.findings.history import Histories
from rollscope.diagnosis.grpo.step import Step
from rollscope.diagnosis.grpo.watch import Watch

_PREFIX = "profile"
_LENGTH = 2  # its column in a batch's values

_Rollout = tuple[int, Floats, Extra]
"""The number of its task, its row of a batch's values, and the rest."""


def replay_files(
    paths: StrPath | Iterable[StrPath], config: ProfileConfig, viewer: str
) -> tuple[Histories, list[str], BadLines]:
    """Give the history that `LiveProfile` would have logged, with notes and bad lines from the reading.

    Rollouts without steps are one step. `viewer` is the command that findings point to.
    """
    files, rollouts = as_paths(paths), defaultdict[object, list[_Rollout]](list)
    grouping = Grouping(config, with_checksums=len(files) > 1, with_completions=True)
    for path, batch in Scanner(grouping.keys, grouping.bad_lines).scan(files):
        extras = [extra or Extra() for extra in batch.extras or [None] * len(batch.places)]
        _measure_in_bytes(batch, extras)
        for task, values, extra in zip(grouping.add(path, batch).tolist(), batch.values, extras, strict=True):
            if task >= 0:
                rollouts[grouping.tasks[task].step].append((task, values, extra))
    grouping.check_usable(files)
    steps: dict[int, list[TaskId | None]] = {step: [step] for step in grouping.steps()}
    histories, curves, watch = Histories(), Curves(), Watch(_PREFIX, viewer)
    for number, members in (steps or {0: list(grouping.of_step)}).items():
        outcomes = grouping.outcomes([origin for step in members for origin in grouping.of_step[step]])
        record = Record(number).add(prefixed(_PREFIX, curves.point(number, outcomes, grouping.rules)))
        watch.observe(
            _step(number, [each for step in members for each in rollouts.pop(step)], grouping), record
        )
        histories.add(record)
    histories.add(Record(number).add(prefixed(_PREFIX, {**watch.examples()})))
    return histories, notes_on(grouping), grouping.bad_lines


def _measure_in_bytes(batch: Batch, extras: Sequence[Extra]) -> None:
    """Take the size of the text for the length, where the file counts no tokens, as with verl and TRL."""
    if np.isnan(batch.values[:, _LENGTH]).all():
        batch.values[:, _LENGTH] = [extra.completion[1] if extra.completion else np.nan for extra in extras]


def _step(number: int, rollouts: list[_Rollout], grouping: Grouping) -> Step:
    tasks, values, extras = zip(*rollouts, strict=True)
    numbers = {task: at for at, task in enumerate(dict.fromkeys(tasks))}
    rewards, _, lengths, cut_offs = np.array(values).T
    advantages = np.array([extra.advantage for extra in extras])
    completions = np.array([extra.completion[0] if extra.completion else np.nan for extra in extras])
    parts = [extra.components or {} for extra in extras]
    names = dict.fromkeys(name for part in parts for name in part)
    return Step(
        number,
        [str(grouping.tasks[task].label) for task in numbers],
        np.array([numbers[task] for task in tasks]),
        rewards,
        lengths,
        cut_offs,
        {name: np.array([part.get(name, np.nan) for part in parts]) for name in names},
        None if np.isnan(advantages).all() else advantages,
        None if np.isnan(completions).all() else completions,
    )
