"""Whole episodes of a policy: many for a score, or one for a film."""

from operator import itemgetter
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from rollscope.core.records import Video
from rollscope.core.signals import Rollout
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.packet import Packet
from rollscope.core.traced.state import MonitorState
from rollscope.envs.vector import BaseEnv, VectorEnv
from rollscope.reducers.tree import Tree

_CHUNK = 25


class Policy(Protocol):
    """What these callbacks need of the trainer's policy, which is a pytree."""

    @property
    def params(self) -> Tree: ...

    def initial_memory(self, batch_shape: tuple[int, ...]) -> Tree: ...

    def act(self, obs: Tree, memory: Tree, key: jax.Array | None = None) -> tuple[Tree, Tree]: ...


class _Game(NamedTuple):
    envs: Tree
    obs: Tree
    memory: Tree
    playing: jax.Array
    elapsed: jax.Array
    earned: jax.Array


def by_run(policy: Policy, runs: int) -> list[Policy]:
    """Split a policy by run. Several seeds' arrays lead with their axis, and a lone one's do not."""
    return [policy] if runs == 1 else [jax.tree.map(itemgetter(run), policy) for run in range(runs)]


def play_episodes(
    envs: VectorEnv,
    monitor: Monitor,
    policy: Policy,
    key: jax.Array,
    *,
    deterministic: bool,
    max_steps: int,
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


class Camera:
    """Films episodes with a policy's most likely actions, in an env of its own."""

    def __init__(self, env: BaseEnv) -> None:
        self._envs = env.vectorized(1, 2**21, render=True)
        self._reset, self._advance = jax.jit(self._envs.reset), jax.jit(self._step)

    def film(self, policy: Policy, key: jax.Array, max_steps: int, frame_skip: int, fps: float) -> Video:
        state, obs = jax.block_until_ready(self._reset(key))
        memory, frames = policy.initial_memory(self._envs.batch_shape), []
        for step in range(max_steps):
            if step % frame_skip == 0:
                frames.append(self._envs.render(state))
            key, state, obs, memory, ended = self._advance(policy, key, state, obs, memory)
            if ended:
                break
        return Video.of(frames, fps)

    def close(self) -> None:
        self._envs.close()

    def _step(self, policy: Policy, key: jax.Array, state: Tree, obs: Tree, memory: Tree) -> tuple[Tree, ...]:
        action, memory = policy.act(obs, memory)
        key, step_key = jax.random.split(key)
        state, outcome = self._envs.step(step_key, state, action)
        return key, state, outcome.obs, memory, outcome.ended[0]
