"""The reward profile of each task, live: returns grouped by `Rollout.task_id` inside jit."""

import time
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from rollscope.callbacks.episodes import no_episodes, reward_terms, run_episodes
from rollscope.core.callback import Callback, Signals
from rollscope.core.errors import InputError
from rollscope.core.records import Record, Table
from rollscope.core.reporter import Reporter
from rollscope.core.signals import time_and_envs
from rollscope.datasets.report import TaskSummary, report_tasks
from rollscope.reducers.episodes import OpenEpisodes
from rollscope.reducers.groups import moments_by_group
from rollscope.reducers.stats import Stats
from rollscope.reducers.tree import as_array

_TABLE = "tasks/per_task"
_SECONDS_BETWEEN_TABLES = 30


class Tasks(Callback):
    """An episode belongs to the task of its last step."""

    needs = ("rollout.task_id",)

    def __init__(self, num_tasks: int, pass_threshold: float | None) -> None:
        self._num_tasks, self._threshold = num_tasks, pass_threshold

    def init(self, signals: Signals) -> OpenEpisodes:
        ids, shape = as_array("task_id", signals.rollout.task_id), time_and_envs(signals.rollout)
        if not jnp.issubdtype(ids.dtype, jnp.integer) or ids.squeeze(range(2, ids.ndim)).shape != shape:
            raise InputError(
                f"`task_id` must be integers shaped {shape}, not {ids.dtype} shaped {ids.shape}."
            )
        return no_episodes(signals.rollout, len(reward_terms(signals.rollout)))

    def observe(self, episodes: OpenEpisodes, signals: Signals) -> tuple[OpenEpisodes, dict[str, Any]]:
        rollout = signals.rollout
        episodes, ended, _, totals = run_episodes(episodes, rollout, list(reward_terms(rollout).values()))
        returns, ids = totals.sum(axis=0), rollout.task_id.reshape(ended.shape).astype(jnp.int32)
        sound = ended & jnp.isfinite(returns)
        values = {
            "_returns": moments_by_group(returns, ids, sound, self._num_tasks),
            "_strays": Stats(sound & ((ids < 0) | (ids >= self._num_tasks)), only="sum"),
        }
        if self._threshold is not None:
            passed = sound & (returns >= self._threshold)
            values["_passes"] = moments_by_group(returns, ids, passed, self._num_tasks)
        return episodes, values

    def summarize(self, window: Mapping[str, Any]) -> dict[str, Any]:
        returns = window["_returns"]
        passes = window["_passes"].count.exact() if "_passes" in window else [None] * self._num_tasks
        rows = zip(
            returns.count.exact(), returns.mean, returns.std, returns.min, returns.max, passes, strict=True
        )
        played = [TaskSummary(task, *row) for task, row in enumerate(rows) if row[0]]
        report = report_tasks(played, prefix="tasks", pass_threshold=self._threshold) if played else {}
        return {**report, "tasks/id_out_of_range": round(window["_strays"].sum) or None}

    # A table costs wandb a file and an upload, so most are held back. The latest is always sent.

    def on_start(self, reporter: Reporter) -> None:
        self._sent_at: dict[int, float] = {}
        self._held: dict[int, Table] = {}
        self._num_runs = 1

    def on_report(self, record: Record, reporter: Reporter) -> None:
        if _TABLE not in record.tables:
            return
        now, self._num_runs = time.monotonic(), record.num_runs
        if record.run in self._sent_at and now - self._sent_at[record.run] < _SECONDS_BETWEEN_TABLES:
            self._held[record.run] = record.tables.pop(_TABLE)
        else:
            self._sent_at[record.run] = now
            self._held.pop(record.run, None)

    def on_end(self, reporter: Reporter) -> None:
        if self._held:
            self._sent_at.clear()
            reporter.log([{_TABLE: self._held.get(run)} for run in range(self._num_runs)])
