"""Scores the policy on envs of its own."""

import time
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any

import jax

from rollscope.callbacks.metrics import MetricsCallback
from rollscope.callbacks.trainer.playing import Policy, play_episodes
from rollscope.callbacks.trainer.training import TrainerCallback, Training
from rollscope.core.callback import Host
from rollscope.core.errors import checked_count, warn_user
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.packet import Packet
from rollscope.envs.vector import BaseEnv, VectorEnv
from rollscope.reducers.percentiles import checked_percentiles


class EvalCallback(TrainerCallback):
    """Plays one episode in each of `num_episodes` envs, so that short episodes are not favoured.

    It logs the `episode/` keys under `eval/`, and uses neither the envs nor the random key of training.

    Args:
        every_steps: Env steps of training between evaluations. There is also one at `total_steps`.
        deterministic: Take the policy's most likely action.
        max_steps: An episode that is still running then counts as truncated.
        env: By default, more of the training env.
        prefix: For a second evaluation's keys.
        at_start: Also evaluate the untrained policy, at step 0.
    """

    def __init__(
        self,
        every_steps: int,
        num_episodes: int = 32,
        *,
        deterministic: bool = True,
        max_steps: int = 10_000,
        percentiles: Iterable[float] = (),
        histograms: bool = False,
        env: BaseEnv | None = None,
        prefix: str = "eval",
        seed: int = 0,
        at_start: bool = False,
    ) -> None:
        self._every = checked_count("every_steps", every_steps)
        self._episodes = checked_count("num_episodes", num_episodes)
        self._max_steps = checked_count("max_steps", max_steps)
        self._deterministic, self._env, self._prefix, self._seed = deterministic, env, prefix, seed
        self._options: dict[str, Any] = {
            "percentiles": checked_percentiles(percentiles),
            "histograms": histograms,
        }
        self._at_start = at_start
        self._envs: VectorEnv | None = None

    def on_fit(self, training: Training) -> None:
        super().on_fit(training)
        options = {**self._options, "exclude": ["episode/total", "tasks/*"]}
        for callback in training.monitor.callbacks:
            if isinstance(callback, MetricsCallback):  # so that a key means the same in training and here
                options["episode_metrics"] = callback.episode_metrics
                options["policies"] = None if self._env else callback.policies
        self._monitor = Monitor([MetricsCallback("episodes", **options)])

    def before_first_update(self, training: Training) -> None:
        if self._at_start:
            with training.reporter.paused():
                self._evaluate(training)

    def after_report(self, training: Training) -> None:
        if training.due(self._every):
            with training.reporter.paused():
                self._evaluate(training)

    def _evaluate(self, training: Training) -> None:
        reporter = training.reporter
        if self._envs is None:
            self._envs = (self._env or training.env).vectorized(self._episodes, self._seed + 2**20)
            self._play = training.over_seeds(partial(self._play_episodes, self._envs))
        started, compiled = time.perf_counter(), reporter.stopwatch.compiling.seconds
        records = self._monitor.decode(self._play(training.step % 2**31))
        seconds = time.perf_counter() - started - (reporter.stopwatch.compiling.seconds - compiled)
        speed_key = f"throughput/{self._prefix}_sps"
        runs = []
        for record in records:
            values = {key: value for entries in record.entries() for key, value in entries.items()}
            if "episode/reward_sum/mean" in values and values["episode/length/max"] == self._max_steps:
                warn_user(
                    "The env's wrapper has no score for an evaluation episode that max_steps cuts short, "
                    "so its return is the sum of the rewards that reach the policy. Raise max_steps if a "
                    "wrapper changes those."
                )
            steps = values["episode/count"] * values.get("episode/length/mean", 0)
            runs.append({self._prefix: values, speed_key: steps / seconds if seconds > 0 else None})
        reporter.log(runs)

    def on_end(self, reporter: Host) -> None:
        if self._envs is not None:
            with closing(self._envs):
                self._envs = None

    def _play_episodes(self, envs: VectorEnv, policy: Policy, seed: jax.Array, step: jax.Array) -> Packet:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self._seed), seed), step)
        return play_episodes(
            envs, self._monitor, policy, key, deterministic=self._deterministic, max_steps=self._max_steps
        )
