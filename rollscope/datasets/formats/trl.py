"""Read TRL's `completions_<step>.parquet`: each reward function's score and the advantage, but no total.

A group's rows are consecutive, and the advantages show how many they are and how the scores were weighted.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, groupby, pairwise
from math import fsum, gcd, nan
from typing import NamedTuple

import numpy as np

from rollscope.datasets.formats.batch import Rollout, TaskId, evaluation_step
from rollscope.datasets.formats.values import as_count, numbers_in, short_columns
from rollscope.datasets.formats.weights import fit_weights
from rollscope.datasets.read.rows import Row

FIELDS = ("advantage",)
RAW_FIELDS = ("completion",)

_UNKNOWN = (
    "no total reward, as TRL logs none and the advantages do not show the weights of {}: rewards are left "
    "out, and verdicts come from the advantages. Give --reward-weights or --reward-key."
)
_SUMMED = "no total reward, as TRL logs none: by the advantages, it is {}."

_Scores = Mapping[str, float]
_Runs = list[tuple[TaskId | None, int]]
"""Each stretch of rows that have one prompt, as that prompt and their number."""


def read(row: Row, line: bytes, rollout: Rollout) -> None:
    if row.get("advantage") is None:
        return
    rollout.advantage = as_count(row["advantage"])
    if "completion" not in row or rollout.task is not None or rollout.failure:
        return
    columns = short_columns(line, ("prompt", "completion"))
    rollout.components = numbers_in(columns)
    # TRL writes scores as floats, so whole numbers beside them were logged with `log_extra`.
    floats = {name: score for name, score in rollout.components.items() if type(columns[name]) is float}
    rollout.scores = floats if floats or None in columns.values() else dict(rollout.components)


class Layout(NamedTuple):
    """Holds what the files of a run show.

    Attributes:
        size: The rollouts in a group, or None if a task's rollouts at a step are one group.
        weights: Of the columns that make up the total, or None if the advantages do not show them.
        evaluation: The prompts of the evaluation set.
    """

    size: int | None = None
    weights: dict[str, float] | None = None
    evaluation: frozenset[TaskId | None] = frozenset()


@dataclass
class _Step:
    tasks: list[TaskId | None] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    scores: list[_Scores] = field(default_factory=list)
    settled: int = field(default=0, compare=False)

    def runs(self) -> _Runs:
        return [(task, len(list(rows))) for task, rows in groupby(self.tasks)]

    def groups(self, size: int | None) -> list[tuple[TaskId | None, int]]:
        """Name each row's group by its task, and by how many groups of that task came before."""
        counters: dict[TaskId | None, Iterator[int]] = defaultdict(count)
        return [(task, next(counters[task]) // size if size else 0) for task in self.tasks]


class Run:
    """Collects the files of one folder. All are added before any is settled, as each shows only a part."""

    def __init__(self) -> None:
        self._layout = Layout()
        self._steps: dict[Hashable, _Step] = defaultdict(_Step)
        self._columns: dict[str, bool] = {}  # whether each has been other than 0
        self._inferred_from: tuple[int, dict[str, bool]] = 0, {}

    def add(self, path: str, rollouts: list[Rollout]) -> None:
        for rollout in rollouts:
            if (scores := rollout.scores) is not None:
                step = self._steps[path, rollout.step, rollout.source]
                step.tasks.append(rollout.task)
                step.advantages.append(rollout.advantage)
                step.scores.append(scores)
                self._columns |= {name: bool(x) for name, x in scores.items() if not self._columns.get(name)}

    def infer(self) -> bool:
        """Work out the layout, and say whether rows that were settled before would now come out otherwise."""
        steps, columns = self._inferred_from
        if len(self._steps) < 1.25 * steps and self._columns == columns:
            return False  # a run that is followed is looked at less and less often
        self._inferred_from, before = (len(self._steps), dict(self._columns)), self._layout
        self._layout = _layout(list(self._steps.values()), list(self._columns))
        return self._layout != before and any(step.settled for step in self._steps.values())

    def settle(self, path: str, rollouts: list[Rollout], *, with_totals: bool) -> None:
        """Give each row its group and its total, and keep an evaluation's rows apart."""
        (size, weights, evaluation), remarks = self._layout, self._remarks()
        of_step = defaultdict(list)
        for rollout in rollouts:
            if rollout.scores is not None:
                of_step[path, rollout.step, rollout.source].append(rollout)
        for key, members in of_step.items():
            step = self._steps[key]
            groups, first = step.groups(size), dict[Hashable, float]()
            pairs = zip(groups, step.advantages, strict=True)
            with_signal = {group for group, x in pairs if abs(first.setdefault(group, x) - x) > 1e-6}
            for rollout, group in zip(members, groups[step.settled :], strict=False):
                if rollout.task in evaluation:
                    rollout.step = evaluation_step(rollout.step)
                elif size and not rollout.prompt_checksum:  # the prompt alone names the task
                    rollout.draw = str(group)
                if with_totals and rollout.scores:
                    _set_total(rollout, rollout.scores, weights, group in with_signal)
                    rollout.remarks += remarks
            step.settled += len(members)

    def _remarks(self) -> tuple[str, ...]:
        if (weights := self._layout.weights) is None:
            return (_UNKNOWN.format(", ".join(self._columns)),)
        terms = [name if weight == 1 else f"{weight:g} × {name}" for name, weight in weights.items()]
        return (_SUMMED.format(" + ".join(terms)),) if len(self._columns) > 1 and terms != ["reward"] else ()


def _set_total(rollout: Rollout, scores: _Scores, weights: _Scores | None, has_signal: bool) -> None:
    if weights is None:
        rollout.reward, rollout.signal, rollout.is_sum = nan, has_signal, True
    elif list(weights) == ["reward"]:
        rollout.reward = scores.get("reward", nan) * weights["reward"]
        (rollout.components or {}).pop("reward", None)
    else:
        rollout.reward = fsum(weight * scores.get(name, 0) for name, weight in weights.items())
        rollout.is_sum = len(weights) > 1 or len(scores) > 1


def _layout(steps: list[_Step], names: list[str]) -> Layout:
    # A batch that serves several steps is logged at each of them.
    steps = [step for before, step in pairwise([_Step(), *steps]) if step != before]
    runs = [step.runs() for step in steps]
    evaluation = _recurring_tail(runs) or _tail_of_other_size(runs)
    common = gcd(*(length for of_step in runs for task, length in of_step if task not in evaluation))
    tasks = [task for step in steps for task in step.tasks]
    rows = [scores for step in steps for scores in step.scores]
    kept = np.array([task not in evaluation and bool(row) for task, row in zip(tasks, rows, strict=True)])
    scores = np.array([[row.get(name, 0) for name in names] for row in rows], float)[kept]
    advantages = np.concatenate([step.advantages for step in steps])[kept]
    batches = np.repeat(np.arange(len(steps)), [len(step.tasks) for step in steps])[kept]
    # The same prompt twice in a row, as with two images, is a run of two groups.
    for size in (*(size for size in range(common, 1, -1) if common % size == 0), None):
        numbers: dict[Hashable, int] = {}
        named = ((number, group) for number, step in enumerate(steps) for group in step.groups(size))
        groups = np.array([numbers.setdefault(group, len(numbers)) for group in named])[kept]
        fits, weights = fit_weights(names, scores, advantages, groups, batches)
        if fits:
            break
    return Layout(size, weights, evaluation)


def _recurring_tail(steps: list[_Runs]) -> frozenset[TaskId | None]:
    """Find the prompts that end the file at regular steps, and are nowhere else.

    An evaluation pushes its rows into the buffer of the training step, and that step's file is written again.
    """
    places: dict[TaskId | None, list[tuple[int, int]]] = defaultdict(list)
    for number, runs in enumerate(steps):
        for from_end, (task, _) in enumerate(reversed(runs)):
            places[task].append((number, from_end))
    tails: dict[tuple[int, ...], dict[int, TaskId | None]] = defaultdict(dict)
    for task, found in places.items():
        numbers, distances = zip(*found, strict=True)
        if len(numbers) > 1 and len(set(distances)) == 1:
            tails[numbers][distances[0]] = task
    regular = [
        tail
        for numbers, tail in tails.items()
        if max(tail) == len(tail) - 1 and len(numbers) + len(tail) > 3 and _is_regular(numbers, len(steps))
    ]
    if len(regular) != 1:  # training prompts recur too, if they are not shuffled
        return frozenset()
    return frozenset(regular[0].values() if len(regular[0]) < len(places) else ())


def _is_regular(numbers: tuple[int, ...], steps: int) -> bool:
    """Say whether these steps are evenly spaced from start to end. The last step may be one more."""
    first, *gaps = np.diff([-1, *numbers, steps]).tolist()
    period, evens = gaps[0], gaps[: -2 if numbers[-1] == steps - 1 else -1]
    return first in (period, 1 if len(numbers) > 2 else 0) and max(gaps) == period and set(evens) <= {period}


def _tail_of_other_size(steps: list[_Runs]) -> frozenset[TaskId | None]:
    """Find the prompts that end a file with groups of another size, as `num_generations_eval` makes them."""
    sizes = Counter(length for runs in steps for _, length in runs)
    usual = max(sizes, key=lambda size: size * sizes[size])
    tails = [list(next(groupby(reversed(runs), lambda run: run[1]))[1]) for runs in steps]
    odd = {task for tail in tails if len(tail) > 1 for task, length in tail if length % usual}
    others = {task for runs, tail in zip(steps, tails, strict=True) for task, _ in runs[: -len(tail)]}
    return frozenset(() if usual == 1 or odd & others else odd)
