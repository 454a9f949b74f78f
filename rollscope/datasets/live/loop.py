"""Profile every step of a training loop, from rollouts in memory."""

import time
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from rollscope.core.errors import InputError, checked_count, warn_user
from rollscope.core.host.delivery import Delivery
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Record
from rollscope.datasets.config import ProfileConfig
from rollscope.datasets.formats.batch import MOST_COMPONENTS, Batch, Floats, Indices, Rollout, TaskId
from rollscope.datasets.formats.values import as_answer, as_id
from rollscope.datasets.live.arrays import numbers, plain, tokens_of
from rollscope.datasets.profile.curves import Curves, Outcomes
from rollscope.datasets.profile.report import Report, prefixed
from rollscope.datasets.profile.tally import RewardCounts, Tally
from rollscope.diagnosis.grpo.step import Step
from rollscope.diagnosis.grpo.watch import Watch

SECONDS_BETWEEN_TABLES = 60  # a table costs wandb a file and an upload


class LiveProfile:
    """Logs the figures of each step's groups of rollouts, and raises an alarm where the step is wrong.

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
        self._curves, self._rewards, self._watch = Curves(), RewardCounts(), Watch(prefix)
        self._step, self._table_step, self._table_due = -1, -1, 0.0
        self._delivery = Delivery(loggers, info or RunInfo(config=self._config.model_dump(mode="json")))

    @property
    def solved(self) -> dict[TaskId, int]:
        """Give the tasks that once had a failure and now always pass, each with the step of the change."""
        return dict(self._curves.solved)

    @property
    def unsolved(self) -> dict[TaskId, int]:
        """Give the tasks that have come up more than once and have never passed, each with how often."""
        return dict(self._curves.unsolved)

    def log(
        self,
        step: int,
        ids: Iterable[object],
        rewards: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        cut_offs: ArrayLike | None = None,
        components: Mapping[str, ArrayLike] | None = None,
        answers: Iterable[object] | None = None,
        metrics: Mapping[str, object] | None = None,
        advantages: ArrayLike | None = None,
        log_probs: ArrayLike | None = None,
        sampler_log_probs: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        entropy: ArrayLike | None = None,
        sources: Iterable[object] | None = None,
    ) -> dict[str, float]:
        """Profile and check one step's rollouts, and log the result. Lists, arrays and tensors all serve.

        Args:
            step: The training step, which must rise from call to call.
            ids: Each rollout's task, by a name that lasts from step to step, such as its row in the dataset.
            rewards: One for each rollout, or a row of them for each id. None or NaN is unscored.
            lengths: Each rollout's output tokens. This and what follows have the shape of `rewards`.
            cut_offs: Whether each rollout hit the token limit.
            components: The parts of the reward, by name.
            answers: Each rollout's final answer, or None, for maj@k.
            metrics: Anything else to log at this step, such as the loss, under its own keys.
            advantages: Those that the loss uses. They are compared with the right formulas.
            log_probs: The trainer's, of each sampled token, before the update. This and the next three have
                the shape of `rewards`, and then an axis of tokens.
            sampler_log_probs: Those that the inference engine gave the same tokens.
            mask: Which tokens the model wrote. Without it, the first `lengths` count, or else all.
            entropy: The policy's at each token.
            sources: The env or data source of each id. Each gets curves of its own.

        Returns:
            The step's scalars, by their logged keys.
        """
        step = checked_count("step", step, least=self._step + 1)
        scores = numbers("rewards", rewards)
        tasks, labels, groups = _groups(ids, sources, scores.shape)
        unknown = np.full(scores.size, np.nan)

        def column(name: str, values: ArrayLike | None) -> Floats:
            return unknown if values is None else numbers(name, values, scores.shape).ravel()

        flags = column("cut_offs", cut_offs)
        if not np.isin(flags[~np.isnan(flags)], (0, 1)).all():
            raise InputError("`cut_offs` must be true or false for each rollout.")
        by_token = dict(log_probs=log_probs, sampler_log_probs=sampler_log_probs, mask=mask, entropy=entropy)  # noqa: C408
        tokens, sizes = tokens_of(by_token, scores.shape, groups, column("lengths", lengths))
        parts = {
            str(name): column(f"components[{name!r}]", part) for name, part in (components or {}).items()
        }
        if len(parts) > MOST_COMPONENTS:
            raise InputError(f"There are {len(parts)} components, and the limit is {MOST_COMPONENTS}.")
        votes = _votes(answers, scores.shape)
        evidence = Step(
            step,
            [f"{task}@{step}" for task in tasks],
            groups,
            scores.ravel(),
            sizes,
            flags,
            parts,
            None if advantages is None else column("advantages", advantages),
            None if np.isnan(sizes).any() else _fingerprints(sizes, votes),
            tokens,
        )
        record = Record(step).add(metrics or {})

        self._step = step
        record.add(prefixed(self._prefix, self._point(evidence, tasks, labels, votes)))
        self._watch.observe(evidence, record)
        if time.monotonic() >= self._table_due:
            record.add(prefixed(self._prefix, self._tables()))
        self._delivery.send(record)
        return dict(record.scalars)

    def close(self) -> None:
        """Log the last tables of solved tasks and of examples for findings, and close the loggers."""
        if self._table_step != self._step and (tables := self._tables()):
            self._delivery.send(Record(self._step).add(prefixed(self._prefix, tables)))
        self._delivery.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _point(
        self, step: Step, tasks: list[TaskId], labels: list[str], votes: list[TaskId | None]
    ) -> Report:
        rollouts = [
            Rollout(reward=reward, output_tokens=length, cut_off=cut_off, answer=vote)
            for reward, length, cut_off, vote in zip(
                step.rewards, step.lengths, step.cut_offs, votes, strict=True
            )
        ]
        for at, rollout in enumerate(rollouts):
            rollout.components = {name: part[at] for name, part in step.components.items()}
        batch, was_judged = Batch.of(rollouts), self._rewards.is_pass_or_fail
        self._rewards.add(batch)
        rules = self._config.rules(self._rewards.is_pass_or_fail)
        if was_judged and rules.threshold is None:
            warn_user(
                "Nothing says which reward passes: give ProfileConfig a pass_threshold for pass figures."
            )
        tally = Tally.of(batch, rules.threshold).merged(step.groups, len(tasks))
        sources = {
            name: tally.take(np.flatnonzero(np.array(labels) == name)) for name in dict.fromkeys(labels)
        }
        return self._curves.point(step.number, Outcomes(tasks, tally, sources, rules))

    def _tables(self) -> Report:
        tables = {**self._curves.tables(), **self._watch.examples()}
        if tables:
            self._table_step = self._step
        self._table_due = time.monotonic() + (SECONDS_BETWEEN_TABLES if tables else 1)
        return tables


def _groups(
    ids: Iterable[object], sources: Iterable[object] | None, shape: tuple[int, ...]
) -> tuple[list[TaskId], list[str], Indices]:
    """List each group's task and source, and each rollout's group. A row of rewards is a group of its own."""
    given, labels = plain(ids), plain(sources)
    if len(shape) not in (1, 2) or not isinstance(given, list) or len(given) != shape[0]:
        count = len(given) if isinstance(given, list) else "no list of"
        raise InputError(
            f"Give one reward, or one row of rewards, for each id: {count} ids, rewards {shape}."
        )
    if labels is not None and (not isinstance(labels, list) or len(labels) != len(given)):
        raise InputError(f"`sources` must have one name for each of the {len(given)} ids.")
    numbered: dict[tuple[TaskId, str, int], int] = {}
    groups = []
    for at, value in enumerate(given):
        if (task := as_id(value, "an id")) is None:
            raise InputError(f"`ids[{at}]` is {value!r}, which names no task.")
        source = str(labels[at]) if labels else ""
        group = f"{source}/{task}" if labels else task, source, at if len(shape) == 2 else 0
        groups.append(numbered.setdefault(group, len(numbered)))
    repeated = np.repeat(np.array(groups, np.intp), shape[1] if len(shape) == 2 else 1)
    return [task for task, _, _ in numbered], [source for _, source, _ in numbered if labels], repeated


def _fingerprints(lengths: Floats, votes: list[TaskId | None]) -> Floats:
    """Number the rollouts by their length and answer, which is all that is known here of what they wrote."""
    seen: dict[object, int] = {}
    return np.array([seen.setdefault(pair, len(seen)) for pair in zip(lengths, votes, strict=True)], float)


def _votes(answers: Iterable[object] | None, shape: tuple[int, ...]) -> list[TaskId | None]:
    if answers is None:
        return [None] * int(np.prod(shape))
    if (given := np.array(plain(answers), object)).shape != shape:
        raise InputError(f"`answers` has the shape {given.shape}, and `rewards` has {shape}.")
    return list(map(as_answer, given.ravel()))
