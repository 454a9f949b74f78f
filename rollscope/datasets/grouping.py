"""Sort a stream of rollouts into tasks."""

from array import array
from collections import Counter
from collections.abc import Sequence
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
from rollscope.datasets.task_file import TaskFile
from rollscope.datasets.wording import counted

ASSUMED_THRESHOLD = 1.0
ORPHAN = -1


class Task(NamedTuple):
    """`row` is its number in the task file, if there is one. verl's steps are separate tasks."""

    id: TaskId
    step: TaskId | None
    row: int | None

    @property
    def label(self) -> TaskId:
        return self.id if self.step is None else f"{self.id}@{self.step}"


class Grouping:
    """What is known after the batches added so far. Its size follows the tasks, not the rollouts.

    Rollouts are tallied by origin, a part of a task, so that they can be merged by task or by group later.

    Attributes:
        tasks: Those that have rollouts, in the order in which they were met.
        first_rollouts: The first rollout of each origin.
    """

    def __init__(
        self, config: ProfileConfig, tasks_path: str | None = None, progress: Progress | None = None
    ) -> None:
        self.config = config
        self.keys = Keys(config.task_key, config.reward_key, config.by)
        self.bad_lines = BadLines(config.strict)
        self.task_file = TaskFile(tasks_path, self.keys, self.bad_lines, progress) if tasks_path else None
        self.tasks: list[Task] = []
        self.first_origin_of_task = array("q")
        self.first_rollouts = RowStore()
        self.rewards = RewardCounts()
        self.origins: dict[Origin, int] = {}
        self.group_of_origin: list[str | None] = []
        self._task_of_origin = array("q")
        self._task_numbers: dict[Task, int] = {}
        self._tally = Tally()

    def add(self, path: str, batch: Batch) -> Indices:
        """Take in a batch, and return the number of each rollout's task, or `ORPHAN`."""
        numbers = list(map(self.origins.get, batch.origins()))
        if None in numbers:
            for at, origin in enumerate(batch.origins()):
                if numbers[at] is None:
                    numbers[at] = self._number(origin, path, batch.places[at])
        origins = np.array(numbers, dtype=np.intp)
        given = self.config.pass_threshold
        self._tally.absorb(
            origins, Tally.of_rollouts(batch.values, ASSUMED_THRESHOLD if given is None else given)
        )
        tasks = np.frombuffer(self._task_of_origin, np.int64)[origins]
        self.rewards.add(batch.values[tasks != ORPHAN, 0])
        return tasks

    @property
    def task_of_origin(self) -> Indices:
        return np.array(self._task_of_origin, dtype=np.intp)

    @property
    def by_origin(self) -> Tally:
        return self._tally.take(slice(len(self.origins)))

    def by_task(self) -> Tally:
        tasks = self.task_of_origin
        joined = np.flatnonzero(tasks != ORPHAN)
        return self._tally.take(joined).merged(tasks[joined], len(self.tasks))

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

    def _number(self, origin: Origin, path: str, place: int | bytes) -> int:
        if (number := self.origins.get(origin)) is not None:
            return number
        number = self.origins[origin] = self.first_rollouts.keep(path, place)
        field, value, step, group = origin
        task = None if value is None else Task(value, step, None)
        if value is not None and self.task_file:
            prompt = str(value) if field == PROMPT else prompt_id(prompt_of(self.first_rollouts.row(number)))
            row = self.task_file.find(field, value, prompt)
            task = None if row is None else Task(self.task_file.ids[row], step, row)
            if row is not None and group is None:
                group = self.task_file.groups[row]
        task_number = ORPHAN if task is None else self._task_numbers.setdefault(task, len(self.tasks))
        if task is not None and task_number == len(self.tasks):
            self.tasks.append(task)
            self.first_origin_of_task.append(number)
        self._task_of_origin.append(task_number)
        self.group_of_origin.append(group)
        return number
