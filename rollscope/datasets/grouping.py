"""Sort a stream of rollouts into tasks."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from rollscope.core.errors import InputError
from rollscope.datasets.batch import Batch, Origin, TaskId
from rollscope.datasets.formats import PROMPT, SPARE_IDS, Keys
from rollscope.datasets.prompts import prompt_id, prompt_of
from rollscope.datasets.rows import BadLines, key_paths
from rollscope.datasets.schema import ProfileConfig
from rollscope.datasets.sources import Progress, display_name
from rollscope.datasets.store import RowStore
from rollscope.datasets.tally import Indices, RewardCounts, Tally
from rollscope.datasets.task_file import Reference, TaskFile
from rollscope.datasets.wording import counted

ASSUMED_THRESHOLD = 1.0
ORPHAN = -1

_NEW = -1
_TaskKey = tuple[TaskId, TaskId | None, int | None]  # a `Task`, as a plain tuple is cheaper to make and hold


class Task(NamedTuple):
    """`row` is its number in the task file, if there is one. verl's steps are separate tasks."""

    id: TaskId
    step: TaskId | None
    row: int | None

    @property
    def label(self) -> TaskId:
        return self.id if self.step is None else f"{self.id}@{self.step}"


def in_task_order(tasks: list[Task]) -> list[int]:
    """Task numbers in the order of the task file, or else by index, or else as they were first met."""
    order = list(range(len(tasks)))  # sorted by one key at a time, as a tuple for each task is costly
    first_met: dict[TaskId, int] = {}
    if any(task.step is not None for task in tasks):
        first_met = {tasks[number].id: number for number in reversed(order)}
        order.sort(key=lambda number: numbers_first(tasks[number].step or 0))
    if tasks and tasks[0].row is not None:
        order.sort(key=lambda number: tasks[number].row or 0)
    elif all(isinstance(task.id, int) for task in tasks):
        order.sort(key=lambda number: tasks[number].id)
    elif first_met:
        order.sort(key=lambda number: first_met[tasks[number].id])
    return order


def numbers_first(label: TaskId) -> tuple[bool, TaskId]:
    """A sort key for a mixture of numbers and text."""
    return isinstance(label, str), label


class Grouping:
    """What is known after the batches added so far. Its size follows the tasks, not the rollouts.

    Rollouts are tallied by origin, a part of a task, so that they can be merged by task or by group later.

    Attributes:
        first_rollouts: The first rollout of each origin.
    """

    def __init__(
        self, config: ProfileConfig, tasks_path: str | None = None, progress: Progress | None = None
    ) -> None:
        self.config = config
        self.keys = Keys(config.task_key, config.reward_key, config.by)
        self.bad_lines = BadLines(config.strict)
        self.task_file = TaskFile(tasks_path, self.keys, self.bad_lines, progress) if tasks_path else None
        self.first_origin_of_task = array("q")
        self.first_rollouts = RowStore()
        self.rewards = RewardCounts()
        self.origins: list[Origin] = []
        self.group_of_origin: list[str | None] = []
        self._origin_numbers: dict[tuple[TaskId | None, ...], dict[TaskId | None, int]] = defaultdict(dict)
        self._task_of_origin = array("q")
        self._task_numbers: dict[_TaskKey, int] = {}
        self._tally = Tally()

    def add(self, path: str, batch: Batch) -> Indices:
        """Take in a batch, and return the number of each rollout's task, or `ORPHAN`."""
        origins = self._origins_of(path, batch)
        given = self.config.pass_threshold
        self._tally.absorb(
            origins, Tally.of_rollouts(batch.values, ASSUMED_THRESHOLD if given is None else given)
        )
        tasks = np.frombuffer(self._task_of_origin, np.int64)[origins]
        self.rewards.add(batch.values[tasks != ORPHAN, 0])
        return tasks

    def tasks(self) -> list[Task]:
        """Those that have rollouts, by number, which is the order in which they were met."""
        return list(map(Task._make, self._task_numbers))

    @property
    def task_of_origin(self) -> Indices:
        return np.array(self._task_of_origin, dtype=np.intp)

    @property
    def by_origin(self) -> Tally:
        return self._tally.take(slice(len(self.origins)))

    def by_task(self) -> Tally:
        tasks, count = self.task_of_origin, len(self._task_numbers)
        if count == len(tasks):  # each task is one origin, so no copy is needed
            return self.by_origin
        return self.by_origin.merged(np.where(tasks == ORPHAN, count, tasks), count + 1).take(slice(count))

    @property
    def threshold(self) -> float | None:
        """The reward that passes: the one given, or 1 where that is clearly meant."""
        if self.config.pass_threshold is None and (self.config.k or self.rewards.only_zeros_and_ones):
            return ASSUMED_THRESHOLD
        return self.config.pass_threshold

    @property
    def ks(self) -> list[int]:
        """The k of each pass@k to report."""
        return [] if self.threshold is None else sorted(set(self.config.k or [1]))

    def notes(self) -> list[str]:
        """How the rollouts were grouped and judged, wherever that took a guess."""
        rollouts: Counter[str | None] = Counter()
        for (field, value, _, _), count in zip(
            self.origins, self.by_origin["rollouts"].tolist(), strict=True
        ):
            rollouts[None if value is None else field] += int(count)
        guesses = {PROMPT: "no task index: grouped by prompt"}
        guesses |= {name: f"no task index or prompt: grouped by {name}" for name in SPARE_IDS}
        notes = [
            f"{counted(rollouts[field], 'rollout')} with {guess}."
            for field, guess in guesses.items()
            if rollouts[field] and not self.keys.task
        ]
        if rollouts[None]:
            lacking = self.keys.task or "task index or prompt"
            notes.append(f"{counted(rollouts[None], 'rollout')} with no {lacking}: counted as orphans.")
        if self.threshold is None:
            notes.append("Rewards are not all 0 or 1: give --pass-threshold for pass rates and pass@k.")
        elif self.config.pass_threshold is None and not self.rewards.only_zeros_and_ones:
            notes.append("A reward of 1 or more is taken to pass; --pass-threshold sets another level.")
        return notes + (self.task_file.notes() if self.task_file else [])

    def check_usable(self, paths: Sequence[str]) -> None:
        """Raise an error that says what was found, unless some task has a scored rollout."""
        tally, joined = self.by_origin, self.task_of_origin != ORPHAN
        if tally["scored"][joined].any():
            return
        problem = f"No usable rollout in {', '.join(map(display_name, paths))}"
        if not self.origins:
            raise InputError(f"{problem}. {self.bad_lines.describe() or 'It is empty.'}")
        if not tally["scored"].any():
            cause = f"none has a score in {self.keys.reward or 'reward'!r} (name the field with --reward-key)"
        elif self.task_file and any(value is not None for _, value, _, _ in self.origins):
            cause = f"no scored rollout matches a task in {self.task_file.name} by index or prompt"
        else:
            lacking = repr(self.keys.task) if self.keys.task else "a task index or a prompt"
            cause = f"no scored rollout has {lacking} (name the field with --task-key)"
        keys = key_paths(self.first_rollouts.row(0))
        raise InputError(f"{problem}: {cause}.\nKeys found: {keys}\n{self.bad_lines.describe()}".strip())

    def _origins_of(self, path: str, batch: Batch) -> Indices:
        fields, tasks, steps, groups = batch.origin_columns
        if tasks and all(column.count(column[0]) == len(column) for column in (fields, steps, groups)):
            # The usual batch, in which only the task varies, needs no tuple for each rollout.
            known = self._origin_numbers[fields[0], steps[0], groups[0]]
            numbers = np.fromiter(map(known.get, tasks, repeat(_NEW)), np.intp, len(tasks))
        else:
            numbers = np.full(len(tasks), _NEW)
        rest, known_before = np.flatnonzero(numbers == _NEW).tolist(), len(self.origins)
        numbers[rest] = [
            self._number((fields[at], tasks[at], steps[at], groups[at]), path, batch.places[at])
            for at in rest
        ]
        self._assign_tasks(range(known_before, len(self.origins)))
        return numbers

    def _number(self, origin: Origin, path: str, place: int | bytes) -> int:
        field, value, step, group = origin
        number = self._origin_numbers[field, step, group].setdefault(value, len(self.origins))
        if number == len(self.origins):
            self.origins.append(origin)
            self.first_rollouts.keep(path, place)
        return number

    def _assign_tasks(self, new_origins: range) -> None:
        task_file = self.task_file
        rows = task_file.join(list(map(self._reference, new_origins))) if task_file else repeat(None)
        for number, row in zip(new_origins, rows, strict=False):
            _, name, step, group = self.origins[number]
            if task_file:
                name = None if row is None else task_file.ids[row]
                group = task_file.groups[row] if group is None and row is not None else group
            next_task = len(self._task_numbers)
            task = ORPHAN if name is None else self._task_numbers.setdefault((name, step, row), next_task)
            if task == next_task:
                self.first_origin_of_task.append(number)
            self._task_of_origin.append(task)
            self.group_of_origin.append(group)

    def _reference(self, origin: int) -> Reference:
        field, value, _, _ = self.origins[origin]
        prompt = str(value) if field == PROMPT else prompt_id(prompt_of(self.first_rollouts.row(origin)))
        return field, value, prompt
