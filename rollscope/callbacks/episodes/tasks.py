"""The reward profile of each task, live: returns grouped by `Rollout.task_id` inside jit."""

import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rollscope.core.callback import Host
from rollscope.core.errors import InputError
from rollscope.core.records import Record, Table
from rollscope.core.signals import Rollout
from rollscope.datasets.profile.report import TaskSummary, report_tasks
from rollscope.reducers.moments import Moments, moments_by_group
from rollscope.reducers.stats import Stats

_TABLE, _STRAYS = "tasks/per_task", "tasks/id_out_of_range"
_SECONDS_BETWEEN_TABLES = 30


class Tasks:
    """The `tasks/` keys of `Episodes`. An episode belongs to the task of its last step."""

    def __init__(self, num_tasks: int, pass_threshold: float | None) -> None:
        self._num_tasks, self._threshold = num_tasks, pass_threshold

    def logged_keys(self) -> list[str]:
        passes = None if self._threshold is None else 1
        return [*self._profile([TaskSummary(0, 1, 0, 0, 0, 0, passes)]), _STRAYS]

    def measure(self, rollout: Rollout, returns: jax.Array, sound: jax.Array) -> dict[str, Moments | Stats]:
        task_id = jnp.asarray(rollout.task_id)
        fits = task_id.shape[:2] == sound.shape and task_id.size == sound.size
        if not (fits and jnp.issubdtype(task_id.dtype, jnp.integer)):
            raise InputError(
                f"`task_id` must be integers shaped {sound.shape}, not {task_id.dtype} {task_id.shape}."
            )
        ids = task_id.reshape(sound.shape).astype(jnp.int32)
        values: dict[str, Moments | Stats] = {
            "_tasks": moments_by_group(returns, ids, sound, self._num_tasks),
            "_strays": Stats(returns, mask=sound & ((ids < 0) | (ids >= self._num_tasks))),
        }
        if self._threshold is not None:
            passed = sound & (returns >= self._threshold)
            values["_passes"] = moments_by_group(returns, ids, passed, self._num_tasks)
        return values

    def summarize(self, window: Mapping[str, Any]) -> dict[str, object]:
        returns = window["_tasks"]
        passes = window["_passes"].count.exact() if "_passes" in window else [None] * self._num_tasks
        rows = zip(
            returns.count.exact(), returns.mean, returns.std, returns.min, returns.max, passes, strict=True
        )
        played = [TaskSummary(task, *row) for task, row in enumerate(rows) if row[0]]
        return {**(self._profile(played) if played else {}), _STRAYS: window["_strays"].count or None}

    def _profile(self, tasks: list[TaskSummary]) -> Mapping[str, object]:
        return report_tasks(tasks, prefix="tasks", pass_threshold=self._threshold)


class TableHolder:
    """A table costs wandb a file and an upload, so most are held back. The latest is always sent."""

    def __init__(self) -> None:
        self._sent_at: dict[int, float] = {}
        self._held: dict[int, Table] = {}
        self._num_runs = 1

    def hold_back(self, record: Record) -> None:
        if _TABLE not in record.tables:
            return
        now, self._num_runs = time.monotonic(), record.num_runs
        if record.run in self._sent_at and now - self._sent_at[record.run] < _SECONDS_BETWEEN_TABLES:
            self._held[record.run] = record.tables.pop(_TABLE)
        else:
            self._sent_at[record.run] = now
            self._held.pop(record.run, None)

    def release(self, reporter: Host) -> None:
        if self._held:
            self._sent_at.clear()
            reporter.log([{_TABLE: self._held.get(run)} for run in range(self._num_runs)])
