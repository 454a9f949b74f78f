"""A reward profile at every step of a training loop, from rollouts in memory."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rollscope.core.errors import InputError, checked_count, warn_user
from rollscope.core.host.delivery import Delivery
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Record
from rollscope.datasets.formats.batch import LARGEST_FIGURE, Extra, TaskId
from rollscope.datasets.formats.values import as_answer, as_id
from rollscope.datasets.profile.curves import Curves, Outcomes
from rollscope.datasets.profile.report import Report, prefixed
from rollscope.datasets.profile.schema import ProfileConfig
from rollscope.datasets.profile.tally import MOST_COMPONENTS, Floats, RewardCounts, Tally
from rollscope.datasets.profile.verdicts import ASSUMED_THRESHOLD

SECONDS_BETWEEN_TABLES = 60  # a table costs wandb a file and an upload


class LiveProfile:
    """Logs the figures of each step's groups of rollouts, as `rollscope profile --logdir` does for a file.

    Example:
        with LiveProfile([TensorBoardLogger("runs/grpo")], ProfileConfig(k=(1, 8))) as live:
            for step in range(steps):
                ...
                live.log(step, task_ids, rewards, lengths=lengths)

    Args:
        loggers: Started now and closed by `close`. Without any, pass the result of `log` on yourself.
        config: How to judge: its `pass_threshold`, `k` and `min_rollouts`.
        prefix: What every key starts with.
        info: The run's hyperparameters and identity, for the loggers.
    """

    def __init__(
        self,
        loggers: Iterable[Logger] = (),
        config: ProfileConfig | None = None,
        *,
        prefix: str = "profile",
        info: RunInfo | None = None,
    ) -> None:
        self._config, self._prefix = config or ProfileConfig(), prefix
        self._curves, self._rewards = Curves(), RewardCounts()
        self._step, self._table_step, self._table_due = -1, -1, 0.0
        self._delivery = Delivery(loggers, info or RunInfo(config=self._config.model_dump(mode="json")))

    @property
    def solved(self) -> dict[TaskId, int]:
        """The tasks that once had a failure and now always pass, each with the step since which it has."""
        return dict(self._curves.solved)

    @property
    def unsolved(self) -> dict[TaskId, int]:
        """The tasks that have come up more than once and have never passed, each with how often it has."""
        return dict(self._curves.unsolved)

    def log(
        self,
        step: int,
        ids: Iterable[Any],
        rewards: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        cut_offs: ArrayLike | None = None,
        components: Mapping[str, ArrayLike] | None = None,
        answers: Iterable[Any] | None = None,
        metrics: Mapping[str, object] | None = None,
    ) -> dict[str, float]:
        """Profile one step's rollouts and log the result. Lists, NumPy arrays and tensors all serve.

        Args:
            step: The training step, which must rise from call to call.
            ids: Each rollout's task, by a name that lasts from step to step, such as its row in the dataset.
            rewards: One for each rollout, or a row of them for each id. None or NaN is unscored.
            lengths: Each rollout's output tokens. This and what follows have the shape of `rewards`.
            cut_offs: Whether each rollout hit the token limit.
            components: The parts of the reward, by name.
            answers: Each rollout's final answer, or None, for maj@k.
            metrics: Anything else to log at this step, such as the loss, under its own keys.

        Returns:
            The step's scalars, by their logged keys.
        """
        step = checked_count("step", step, least=self._step + 1)
        scores = _numbers("rewards", rewards)
        tasks, groups = _groups(ids, scores.shape)
        unknown = np.full(scores.size, np.nan)

        def column(name: str, values: ArrayLike | None) -> Floats:
            return unknown if values is None else _numbers(name, values, scores.shape).ravel()

        flags = column("cut_offs", cut_offs)
        if not np.isin(flags[~np.isnan(flags)], (0, 1)).all():
            raise InputError("`cut_offs` must be true or false for each rollout.")
        values = np.stack([scores.ravel(), unknown, column("lengths", lengths), flags], axis=1)
        parts = {
            str(name): column(f"components[{name!r}]", part) for name, part in (components or {}).items()
        }
        extras = _extras(parts, answers, scores.shape)
        record = Record(step).add(metrics or {})

        self._step, was_judged = step, self._rewards.is_pass_or_fail
        self._rewards.add(values[:, 0], extras)
        rules = self._config.rules(self._rewards.is_pass_or_fail)
        if was_judged and rules.threshold is None:
            warn_user(
                "Nothing says which reward passes: give ProfileConfig a pass_threshold for pass figures."
            )
        threshold = ASSUMED_THRESHOLD if rules.threshold is None else rules.threshold
        tally = Tally.of_rollouts(values, threshold, extras).merged(groups, len(tasks))
        report = self._curves.point(step, Outcomes(tasks, tally, {}), rules)
        if time.monotonic() >= self._table_due:
            report |= self._tables()
        self._delivery.send(record.add(prefixed(self._prefix, report)))
        return dict(record.scalars)

    def close(self) -> None:
        """Log the last table of solved and unsolved tasks, and close the loggers."""
        if self._table_step != self._step and (tables := self._tables()):
            self._delivery.send(Record(self._step).add(prefixed(self._prefix, tables)))
        self._delivery.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tables(self) -> Report:
        if tables := self._curves.tables():
            self._table_step, self._table_due = self._step, time.monotonic() + SECONDS_BETWEEN_TABLES
        return tables


def _plain(values: Any) -> Any:
    """`tolist` also serves a tensor that is on a GPU, has a gradient, or is bfloat16."""
    if hasattr(values, "tolist"):
        return values.tolist()
    is_nested = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
    return [_plain(value) for value in values] if is_nested else values


def _numbers(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
    try:
        numbers = np.array(_plain(values), np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"`{name}` must be an array of numbers: {error}") from None
    if shape is not None and numbers.shape != shape:
        raise InputError(f"`{name}` has the shape {numbers.shape}, and `rewards` has {shape}.")
    return np.where(np.abs(numbers) <= LARGEST_FIGURE, numbers, np.nan)


def _groups(ids: Iterable[Any], shape: tuple[int, ...]) -> tuple[list[TaskId], np.ndarray]:
    """List each group's task, and each rollout's group. A row of rewards is a group of its own."""
    given = _plain(ids)
    if len(shape) not in (1, 2) or not isinstance(given, list) or len(given) != shape[0]:
        count = len(given) if isinstance(given, list) else "no list of"
        raise InputError(
            f"Give one reward, or one row of rewards, for each id: {count} ids, rewards {shape}."
        )
    tasks = []
    for at, value in enumerate(given):
        if (task := as_id(value, "an id")) is None:
            raise InputError(f"`ids[{at}]` is {value!r}, which names no task.")
        tasks.append(task)
    if len(shape) == 2:
        return tasks, np.repeat(np.arange(shape[0]), shape[1])
    numbers: dict[TaskId, int] = {}
    groups = [numbers.setdefault(task, len(numbers)) for task in tasks]
    return list(numbers), np.array(groups, np.intp)


def _extras(parts: dict[str, Floats], answers: Iterable[Any] | None, shape: tuple[int, ...]) -> list[Extra]:
    if len(parts) > MOST_COMPONENTS:
        raise InputError(f"There are {len(parts)} components, and the limit is {MOST_COMPONENTS}.")
    votes: list[TaskId | None] = [None] * int(np.prod(shape))
    if answers is not None:
        given = np.array(_plain(answers), object)
        if given.shape != shape:
            raise InputError(f"`answers` has the shape {given.shape}, and `rewards` has {shape}.")
        votes = list(map(as_answer, given.ravel()))
    return [Extra({name: part[at] for name, part in parts.items()}, vote) for at, vote in enumerate(votes)]
