"""A JAX env under `vmap`, with its time limit and its resets."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from rollscope.core.errors import InputError
from rollscope.envs.env import Env
from rollscope.envs.vector import Outcome, VectorEnv, along, where_env
from rollscope.reducers.tree import Tree


class BatchState(struct.PyTreeNode):
    """`alive` marks the agents that have not finished their episode."""

    envs: Tree
    elapsed: jax.Array
    alive: jax.Array


class Batched(VectorEnv):
    def __init__(self, env: Env, num_envs: int) -> None:
        super().__init__(env, num_envs)
        self._env = env

    def reset(self, key: jax.Array) -> tuple[BatchState, Tree]:
        states, obs = jax.vmap(self._env.reset)(jax.random.split(key, self.num_envs))
        state = BatchState(states, jnp.zeros(self.num_envs, jnp.int32), jnp.ones(self.batch_shape, bool))
        # Weak types would change in the first step, and compile the update a second time.
        return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf, (state, obs))

    def step(self, key: jax.Array, state: BatchState, action: Tree) -> tuple[BatchState, Outcome]:
        keys = jax.random.split(key, self.num_envs)
        step = jax.vmap(self._env.step)(keys, state.envs, self.clipped(action))
        elapsed = state.elapsed + 1
        terminated, truncated = (
            jnp.broadcast_to(along(flag.astype(bool), state.alive), self.batch_shape)
            for flag in (step.terminated, step.truncated)
        )
        if self._env.max_steps is not None:
            truncated |= along(elapsed >= self._env.max_steps, truncated)
        alive = state.alive & ~terminated & ~truncated
        ended = ~alive.reshape(self.num_envs, -1).any(axis=1)

        def with_resets(going_on: tuple[BatchState, Tree]) -> tuple[BatchState, Tree]:
            fresh = self.reset(jax.random.fold_in(key, self.num_envs))
            return where_env(ended, jax.tree.map_with_path(_keeping_scores, fresh, going_on), going_on)

        going_on = jax.tree.map_with_path(
            _as_at_reset,
            (BatchState(step.state, elapsed, alive), step.obs),
            jax.eval_shape(self.reset, key),
        )
        if self._env.costly_reset:
            next_state, obs = lax.cond(ended.any(), with_resets, lambda same: same, going_on)
        else:
            next_state, obs = with_resets(going_on)
        return next_state, Outcome(
            obs=obs,
            final_obs=going_on[1],
            reward=jax.tree.map(lambda term: jnp.broadcast_to(along(term, alive), alive.shape), step.reward),
            terminated=terminated,
            truncated=truncated,
            ended=ended,
            valid=state.alive if self.agents else None,
            metrics=step.metrics,
            task_id=step.task_id,
            episode_return=None if self.agents or self._env.max_steps else _logged_score(step.metrics),
        )

    def render(self, state: BatchState) -> np.ndarray:
        return self._env.render(jax.tree.map(lambda leaf: leaf[0], state.envs))


def _logged_score(metrics: Tree) -> jax.Array | None:
    """What gymnax's `LogWrapper` has summed, inside any wrapper that changes the rewards."""
    if not (
        isinstance(metrics, Mapping) and {"returned_episode", "returned_episode_returns"} <= metrics.keys()
    ):
        return None
    return jnp.where(metrics["returned_episode"], metrics["returned_episode_returns"], jnp.nan)


def _keeping_scores(path: jax.tree_util.KeyPath, fresh: jax.Array, earlier: jax.Array) -> jax.Array:
    """A `LogWrapper` remembers its last episode, which a reset from outside would clear."""
    return earlier if getattr(path[-1], "name", "").startswith("returned_episode_") else fresh


def _as_at_reset(path: jax.tree_util.KeyPath, leaf: jax.Array, first: jax.ShapeDtypeStruct) -> jax.Array:
    if leaf.dtype == first.dtype and not leaf.weak_type:
        return leaf
    if jnp.issubdtype(leaf.dtype, jnp.floating) and not jnp.issubdtype(first.dtype, jnp.floating):
        name = ("state", "obs")[getattr(path[0], "idx", 0)] + jax.tree_util.keystr(path[1:]).removeprefix(
            ".envs"
        )
        raise InputError(f"The env's {name} is {first.dtype} after `reset` and {leaf.dtype} after `step`.")
    return leaf.astype(first.dtype)
