"""Sort a stream of rollouts into tasks."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from rollscope.datasets.config import ProfileConfig, Rules
from rollscope.datasets.formats.batch import EVALUATION, Batch, Indices, TaskId
from rollscope.datasets.profile.curves import Outcomes
from rollscope.datasets.profile.naming import Names
from rollscope.datasets.profile.origins import Origins
from rollscope.datasets.profile.tally import RewardCounts, Tally
from rollscope.datasets.profile.task_file import TaskFile
from rollscope.datasets.read.lines import Progress
from rollscope.datasets.read.rows import BadLines

ORPHAN, REPEAT = -1, -2


class Task(Struct, frozen=True, gc=False):
    """Names a task at one step. `row` is its number in the task file, if there is one."""

    id: TaskId
    step: TaskId | None
    row: int | None

    @property
    def label(self) -> TaskId:
        return self.id if self.step is None else f"{self.id}@{self.step}"


def numbers_first(label: TaskId | None) -> tuple[bool, TaskId]:
    """Make a sort key for a mixture of numbers and text."""
    return isinstance(label, str), label or 0


class Grouping:
    """Holds what the batches so far have shown. Its size follows the tasks, not the rollouts.

    Rollouts are tallied by origin, a part of a task, so that they can be merged by task or by group later.

    Attributes:
        tasks: Those that have rollouts, in the order in which they were met.
        first_origins: The first origin of each task.
        of_step: The origins of each step, apart from orphans.
        repeats: How many rollouts were left out for having been counted already.
        components: The names of the reward's components, if the user has weighted any.
    """

    def __init__(
        self, config: ProfileConfig, tasks_path: str | None = None, progress: Progress | None = None
    ) -> None:
        self.config, self.bad_lines = config, BadLines(config.strict)
        self.task_file = TaskFile(tasks_path, config, self.bad_lines, progress) if tasks_path else None
        self.origins, self.rewards = Origins(), RewardCounts()
        self.names = Names(self.origins)
        self.tasks: list[Task] = []
        self.first_origins = array("q")
        self.of_step: dict[TaskId | None, list[int]] = defaultdict(list)
        self.repeats = 0
        self.components: set[str] = set()
        self._task_numbers: dict[Task, int] = {}
        self._task_of_origin = array("q")
        self._group_of_origin: list[str | None] = []
        self._labels: set[tuple[str | None, str | None]] = set()
        self._tally = Tally.of(Batch.of([]), config.pass_threshold)

    def add(self, path: str, batch: Batch) -> Indices:
        """Take in a batch, and return the number of each rollout's task, or `ORPHAN` or `REPEAT`."""
        origins, repeated = self.origins.add(path, batch)
        self._assign_tasks(range(len(self._task_of_origin), len(self.origins)))
        self.repeats += int(repeated.sum())
        if self.config.reward_weights:
            self.components.update(*filter(None, batch.components))
        tally = Tally.of(batch.where(~repeated), self.config.pass_threshold, self._tally.components)
        self._tally.absorb(origins[~repeated], tally)
        tasks = np.where(repeated, REPEAT, np.frombuffer(self._task_of_origin, np.int64)[origins])
        self.rewards.add(batch.where(tasks >= 0))
        return tasks

    @property
    def rules(self) -> Rules:
        return self.config.rules(self.rewards.is_pass_or_fail)

    @property
    def by_origin(self) -> Tally:
        return self._tally.take(slice(len(self.origins)))

    def by_task(self) -> Tally:
        if len(self.tasks) == len(self.origins):  # each task is one origin, so no copy is needed
            return self.by_origin
        return self.merged(range(len(self.origins)))[1]

    def merged(self, origins: Sequence[int]) -> tuple[Indices, Tally]:
        """Merge these origins by task, leaving out orphans. Return the tasks' numbers and their tally."""
        numbers = np.array(origins, np.intp)
        tasks = np.frombuffer(self._task_of_origin, np.int64)[numbers]
        distinct, which = np.unique(tasks[tasks != ORPHAN], return_inverse=True)
        return distinct, self._tally.take(numbers[tasks != ORPHAN]).merged(which, len(distinct))

    def outcomes(self, step: int | None = None) -> Outcomes:
        """Gather what a point of the curves needs of a step, or else of all rollouts."""
        origins = range(len(self.origins)) if step is None else self.of_step[step]
        numbers, tally = self.merged(origins)
        sources = self.by_label(origins) if len(self._labels) > 1 else {}
        tallies = {label: self.merged(own)[1] for label, own in sources.items() if label is not None}
        return Outcomes([self.tasks[number].id for number in numbers.tolist()], tally, tallies, self.rules)

    @property
    def label_column(self) -> str:
        """Name what the breakdown is by: the user's column, or the env if there are several, or the agent."""
        return self.config.by or ("env" if len({env for env, _ in self._labels}) > 1 else "agent")

    def by_label(self, origins: Sequence[int]) -> dict[str | None, list[int]]:
        by_env, members = not self.config.by and self.label_column == "env", defaultdict(list)
        for origin in origins:
            label = self.origins[origin].context.env if by_env else self._group_of_origin[origin]
            members[label].append(origin)
        return members

    def steps(self) -> list[int]:
        """List the training steps in order, or none unless every rollout of training has one."""
        steps = [step for step in self.of_step if isinstance(step, int) and 0 <= step < 2**63]
        others = self.of_step.keys() - steps
        return sorted(steps) if all(str(step).startswith(EVALUATION) for step in others) else []

    def order(self) -> Indices:
        """Sort the tasks as in the task file, or else by index, or else as first met, and then by step."""
        names = [task.id if task.row is None else task.row for task in self.tasks]
        ranked = sorted(set(names)) if all(isinstance(name, int) for name in names) else dict.fromkeys(names)
        by_name = {name: rank for rank, name in enumerate(ranked)}
        by_step = {step: rank for rank, step in enumerate(sorted(self.of_step, key=numbers_first))}
        return np.lexsort(([by_step[task.step] for task in self.tasks], [by_name[name] for name in names]))

    def _assign_tasks(self, new_origins: range) -> None:
        task_file = self.task_file
        rows = task_file.join(self.origins, new_origins) if task_file else [None] * len(new_origins)
        for number, row in zip(new_origins, rows, strict=True):
            context, name = self.origins[number].context, self.origins[number].id
            group, task = context.group, ORPHAN
            if task_file:
                name = None if row is None else task_file.ids[row]
                group = task_file.groups[row] if group is None and row is not None else group
            elif name is not None and not self.config.task_key:
                # A breakdown must not change the tasks.
                name = self.names.by_content(name, self.origins.leader(number) if self.config.by else number)
            if name is not None:
                key = Task(self.names.by_draw(name, context) if context.draw else name, context.step, row)
                if (task := self._task_numbers.setdefault(key, len(self.tasks))) == len(self.tasks):
                    self.tasks.append(key)
                    self.first_origins.append(number)
                self.of_step[context.step].append(number)
                self._labels.add((context.env, group))
            self._task_of_origin.append(task)
            self._group_of_origin.append(group)
