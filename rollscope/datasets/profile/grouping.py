"""Sort a stream of rollouts into tasks."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np

from rollscope.core.errors import InputError
from rollscope.datasets.formats.batch import EVALUATION, Batch, Context, TaskId
from rollscope.datasets.formats.prompts import prompt_id, prompt_of
from rollscope.datasets.formats.reader import Keys
from rollscope.datasets.formats.values import PROMPT
from rollscope.datasets.profile.curves import Outcomes
from rollscope.datasets.profile.naming import Names, Origin
from rollscope.datasets.profile.repeats import Repeats
from rollscope.datasets.profile.schema import ProfileConfig
from rollscope.datasets.profile.tally import Indices, RewardCounts, Tally
from rollscope.datasets.profile.task_file import Reference, TaskFile
from rollscope.datasets.profile.verdicts import ASSUMED_THRESHOLD, Rules
from rollscope.datasets.read.files import display_name
from rollscope.datasets.read.lines import Progress
from rollscope.datasets.read.rows import BadLines, Json, key_paths
from rollscope.datasets.read.store import RowStore, full_row, line_at

ORPHAN, REPEAT = -1, -2

_PROMPTS_CHECKED = 20
_NEW = -1


class Task(NamedTuple):
    """`row` is its number in the task file, if there is one. Each step has its own tasks."""

    id: TaskId
    step: TaskId | None
    row: int | None

    @property
    def label(self) -> TaskId:
        return self.id if self.step is None else f"{self.id}@{self.step}"


def in_task_order(tasks: list[Task]) -> list[int]:
    """Sort task numbers as in the task file, or else by index, or else as they were first met."""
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
    """Make a sort key for a mixture of numbers and text."""
    return isinstance(label, str), label


class Grouping:
    """What is known after the batches added so far. Its size follows the tasks, not the rollouts.

    Rollouts are tallied by origin, a part of a task, so that they can be merged by task or by group later.

    Attributes:
        tasks: Those that have rollouts, in the order in which they were met.
        of_step: The origins of each step.
        first_rollouts: The first rollout of each origin.
        repeats: How many rollouts were left out for having been counted already.
        reworded: The id of a task whose rollouts, in one file, have different prompts, if one was noticed.
    """

    def __init__(
        self,
        config: ProfileConfig,
        tasks_path: str | None = None,
        progress: Progress | None = None,
        *,
        with_checksums: bool = False,
        with_completions: bool = False,
    ) -> None:
        self.config = config
        paths = config.task_key, config.reward_key, config.by, config.step_key, config.answer_key
        with_answers = max(config.k, default=1) > 1
        self.keys = Keys(*paths, config.reward_weights, with_answers, with_checksums, with_completions)
        self.bad_lines = BadLines(config.strict)
        self.task_file = TaskFile(tasks_path, self.keys, self.bad_lines, progress) if tasks_path else None
        self.first_origin_of_task = array("q")
        self.first_rollouts = RowStore()
        self.rewards = RewardCounts()
        self.origins: list[Origin] = []
        self.tasks: list[Task] = []
        self.of_step: dict[TaskId | None, list[int]] = defaultdict(list)
        self._groups: list[str | None] = []
        self._labels: set[tuple[str | None, str | None]] = set()
        self.names = Names(self.origins, self._prompt_id)
        self.repeats = 0
        self.reworded: TaskId | None = None
        self._prompts_to_check = _PROMPTS_CHECKED
        self._path = ""
        self._origin_numbers: dict[Origin, int] = {}
        self._in_this_file: dict[Context, dict[TaskId | None, int]] = defaultdict(dict)
        self._leaders: dict[tuple[Context, TaskId | None], int] = {}
        self._task_of_origin, self._checksum_of_origin = array("q"), array("q")
        self._task_numbers: dict[Task, int] = {}
        self._components: set[str] = set()
        self._seen = Repeats()
        self._tally = Tally()

    def add(self, path: str, batch: Batch) -> Indices:
        """Take in a batch, and return the number of each rollout's task, or `ORPHAN` or `REPEAT`."""
        if path != self._path:
            self._path = path
            self.next_file()
        known_before, origins = len(self.origins), self._origins_of(batch)
        repeated = self._seen.find(origins, batch)
        unlike = np.frombuffer(self._checksum_of_origin, np.int64)[origins] != batch.prompt_checksums
        # Another checksum may be only another spelling, so a few such prompts are read in full.
        suspects = np.flatnonzero(unlike)[: self._prompts_to_check].tolist()
        self._prompts_to_check -= len(suspects)
        if any(self._has_other_prompt(batch, at, origins[at]) for at in suspects):
            self._prompts_to_check, self.names.prompts_vary = 0, True
        self._assign_tasks(range(known_before, len(self.origins)))
        for at in np.flatnonzero(unlike & repeated).tolist():
            repeated[at] = not self._has_other_prompt(batch, at, origins[at])
        self.repeats += int(repeated.sum())
        kept, given = ~repeated, self.config.pass_threshold
        threshold, extras = ASSUMED_THRESHOLD if given is None else given, list(compress(batch.extras, kept))
        if self.keys.weights:
            self._components.update(*(extra.components or () for extra in extras if extra))
        self._tally.absorb(origins[kept], Tally.of_rollouts(batch.values[kept], threshold, extras))
        tasks = np.where(repeated, REPEAT, np.frombuffer(self._task_of_origin, np.int64)[origins])
        self.rewards.add(batch.values[tasks >= 0, 0], list(compress(batch.extras, tasks >= 0)))
        return tasks

    def next_file(self) -> None:
        """Forget the ids and rollout indexes met so far, which hold only within their file."""
        self._in_this_file.clear()
        self._leaders.clear()
        self._seen.next_file()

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

    def outcomes(self, origins: Sequence[int]) -> Outcomes:
        """Gather what a point of the curves needs of these origins."""
        numbers, tally = self.merged(origins)
        sources = self.by_label(origins) if len(self._labels) > 1 else {}
        tallies = {label: self.merged(own)[1] for label, own in sources.items() if label is not None}
        return Outcomes([self.tasks[number].id for number in numbers.tolist()], tally, tallies)

    @property
    def label_column(self) -> str:
        """Name what the breakdown is by: the user's column, or the env if there are several, or the agent."""
        return self.config.by or ("env" if len({env for env, _ in self._labels}) > 1 else "agent")

    def by_label(self, origins: Sequence[int]) -> dict[str | None, list[int]]:
        by_env, members = not self.config.by and self.label_column == "env", defaultdict(list)
        for origin in origins:
            members[self.origins[origin][0].env if by_env else self._groups[origin]].append(origin)
        return members

    @property
    def rules(self) -> Rules:
        return self.config.rules(self.rewards.is_pass_or_fail)

    def steps(self) -> list[int]:
        """List the training steps in order, or none unless every rollout of training has one."""
        steps = [step for step in self.of_step if isinstance(step, int) and 0 <= step < 2**63]
        others = self.of_step.keys() - steps
        return sorted(steps) if all(str(step).startswith(EVALUATION) for step in others) else []

    def check_usable(self, paths: Sequence[str]) -> None:
        """Raise an error that says what was found, unless some task has a scored rollout."""
        tally, joined = self.by_origin, np.array(self._task_of_origin) != ORPHAN
        if self.origins and (unknown := (self.keys.weights or {}).keys() - self._components):
            known = ", ".join(sorted(self._components)) or "none"
            raise InputError(f"No rollout has the component {min(unknown)!r} to weight. They have: {known}.")
        if tally["graded"][joined].any():
            return
        problem = f"No usable rollout in {', '.join(map(display_name, paths))}"
        if not self.origins:
            raise InputError(f"{problem}. {self.bad_lines.describe() or 'It is empty.'}")
        if not tally["graded"].any():
            cause = f"none has a score in {self.keys.reward or 'reward'!r} (name the field with --reward-key)"
        elif self.task_file and any(value is not None for _, value, _ in self.origins):
            cause = f"no scored rollout matches a task in {self.task_file.name} by index or prompt"
        else:
            lacking = repr(self.keys.task) if self.keys.task else "a task index or a prompt"
            cause = f"no scored rollout has {lacking} (name the field with --task-key)"
        keys = key_paths(self.first_rollouts.row(0))
        raise InputError(f"{problem}: {cause}.\nKeys found: {keys}\n{self.bad_lines.describe()}".strip())

    def _origins_of(self, batch: Batch) -> Indices:
        contexts, tasks = batch.contexts, batch.tasks
        if tasks and contexts.count(contexts[0]) == len(contexts):
            # The usual batch, in which only the task varies, needs no call for each rollout.
            known = self._in_this_file[contexts[0]]
            numbers = np.fromiter(map(known.get, tasks, repeat(_NEW)), np.intp, len(tasks))
        else:
            numbers = np.full(len(tasks), _NEW)
        rest = np.flatnonzero(numbers == _NEW).tolist()
        checksums = batch.prompt_checksums.tolist()
        numbers[rest] = [
            self._number((contexts[at], tasks[at], checksums[at]), batch.places[at]) for at in rest
        ]
        return numbers

    def _number(self, origin: Origin, place: int | bytes) -> int:
        context, value, checksum = origin
        known = self._in_this_file[context]
        if (number := known.get(value)) is None:
            number = known[value] = self._origin_numbers.setdefault(origin, len(self.origins))
            if number == len(self.origins):
                self.origins.append(origin)
                self._checksum_of_origin.append(checksum)
                self.first_rollouts.keep(self._path, place)
        return number

    def _assign_tasks(self, new_origins: range) -> None:
        task_file = self.task_file
        rows = task_file.join(list(map(self._reference, new_origins))) if task_file else repeat(None)
        for number, row in zip(new_origins, rows, strict=False):
            context, name, _ = self.origins[number]
            group = context.group
            if task_file:
                name = None if row is None else task_file.ids[row]
                group = task_file.groups[row] if group is None and row is not None else group
            elif name is not None and not self.keys.task:
                name = self.names.by_content(name, self._leader(number))
            if name is not None and context.draw:
                name = self.names.by_draw(name, context)
            task = ORPHAN
            if name is not None:
                task = self._task_numbers.setdefault(key := Task(name, context.step, row), len(self.tasks))
                if task == len(self.tasks):
                    self.tasks.append(key)
                    self.first_origin_of_task.append(number)
                self.of_step[context.step].append(number)
                self._labels.add((context.env, group))
            self._task_of_origin.append(task)
            self._groups.append(group)

    def _leader(self, origin: int) -> int:
        """Find the first origin that differs only in its group, as a breakdown must not change the tasks."""
        if not self.keys.group:
            return origin
        context, value, _ = self.origins[origin]
        return self._leaders.setdefault((context._replace(group=None), value), origin)

    def _has_other_prompt(self, batch: Batch, at: int, origin: int) -> bool:
        prompt = prompt_id(prompt_of(full_row(line_at(self._path, batch.places[at]))))
        if differs := prompt is not None and self._prompt_id(origin) not in (None, prompt):
            self.reworded = batch.tasks[at]
        return differs

    def _reference(self, origin: int) -> Reference:
        context, value, _ = self.origins[origin]
        prompt = str(value) if context.field == PROMPT else self._prompt_id(origin)
        return Reference(context.field, value, prompt, context.truth, partial(self._prompt, origin))

    def _prompt(self, origin: int) -> Json:
        return prompt_of(self.first_rollouts.row(origin))

    def _prompt_id(self, origin: int) -> str | None:
        return prompt_id(self._prompt(origin))
