"""Score the policy on envs of its own."""

import time
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rollscope.callbacks.metrics import MetricsCallback
from rollscope.callbacks.trainer.training import Policy, TrainerCallback, Training
from rollscope.core.callback import Host
from rollscope.core.errors import checked_count, warn_user
from rollscope.core.signals import Rollout
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.packet import Packet
from rollscope.core.traced.state import MonitorState
from rollscope.envs.types import EnvState, Memory, Obs
from rollscope.envs.vector import BaseEnv, VectorEnv
from rollscope.reducers.percentiles import checked_percentiles

_CHUNK = 25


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
        self.every_steps, self.at_start = checked_count("every_steps", every_steps), at_start
        self._episodes = checked_count("num_episodes", num_episodes)
        self._max_steps = checked_count("max_steps", max_steps)
        self._deterministic, self._env, self._prefix, self._seed = deterministic, env, prefix, seed
        self._percentiles, self._histograms = checked_percentiles(percentiles), histograms
        self._envs: VectorEnv | None = None

    def on_fit(self, training: Training) -> None:
        super().on_fit(training)
        # Episodes are summed as in training, so that a key means the same there and here.
        theirs = [each for each in training.monitor.callbacks if isinstance(each, MetricsCallback)]
        metrics = MetricsCallback(
            "episodes",
            percentiles=self._percentiles,
            histograms=self._histograms,
            exclude=["episode/total", "tasks/*"],
            episode_metrics=theirs[-1].episode_metrics if theirs else None,
            policies=theirs[-1].policies if theirs and not self._env else None,
        )
        self._monitor = Monitor([metrics])

    def act(self, training: Training) -> None:
        reporter = training.reporter
        if self._envs is None:
            self._envs = (self._env or training.env).vectorized(self._episodes, self._seed + 2**20)
            self._play = training.over_seeds(partial(self._play_episodes, self._envs))
        started, compiled = time.perf_counter(), reporter.stopwatch.compiling.seconds
        records = self._monitor.decode(self._play(training.step % 2**31))
        seconds = time.perf_counter() - started - (reporter.stopwatch.compiling.seconds - compiled)
        speed_key, runs = f"throughput/{self._prefix}_sps", []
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
        envs, self._envs = self._envs, None
        if envs:
            envs.close()

    def _play_episodes(self, envs: VectorEnv, policy: Policy, seed: jax.Array, step: jax.Array) -> Packet:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self._seed), seed), step)
        return play_episodes(
            envs, self._monitor, policy, key, deterministic=self._deterministic, max_steps=self._max_steps
        )


class _Game(NamedTuple):
    envs: EnvState
    obs: Obs
    memory: Memory
    playing: jax.Array
    elapsed: jax.Array
    earned: jax.Array


def play_episodes(
    envs: VectorEnv, monitor: Monitor, policy: Policy, key: jax.Array, *, deterministic: bool, max_steps: int
) -> Packet:
    """Play one episode in each env, so that short episodes are not favoured."""
    reset_key, play_key = jax.random.split(key)

    def play_step(game: _Game, _: None) -> tuple[_Game, Rollout]:
        act_key, env_key = jax.random.split(jax.random.fold_in(play_key, game.elapsed))
        action, memory = policy.act(game.obs, game.memory, None if deterministic else act_key)
        state, outcome = envs.step(env_key, game.envs, action)
        is_last, earned = game.elapsed + 1 >= max_steps, game.earned
        if (score := outcome.episode_return) is not None:  # its wrapper knows nothing of our limit
            earned += sum(jax.tree.leaves(outcome.reward))
            outcome = outcome.replace(episode_return=jnp.where(is_last & ~outcome.ended, earned, score))
        outcome = outcome.cut_short(is_last).only(game.playing)
        game = _Game(state, outcome.obs, memory, game.playing & ~outcome.ended, game.elapsed + 1, earned)
        return game, envs.as_rollout(outcome)

    def play_chunk(both: tuple[_Game, MonitorState]) -> tuple[_Game, MonitorState]:
        game, rollout = lax.scan(play_step, both[0], length=_CHUNK)
        return game, monitor.observe(both[1], rollout=rollout)

    def unfinished(both: tuple[_Game, MonitorState]) -> jax.Array:
        return both[0].playing.any() & (both[0].elapsed < max_steps)

    memory, playing = policy.initial_memory(envs.batch_shape), jnp.ones(envs.num_envs, bool)
    game = _Game(*envs.reset(reset_key), memory, playing, jnp.int32(0), jnp.zeros(envs.num_envs))
    example = jax.eval_shape(lambda: lax.scan(play_step, game, length=_CHUNK)[1])
    _, metrics = lax.while_loop(unfinished, play_chunk, (game, monitor.init(rollout=example)))
    return monitor.drain(metrics)[1]
