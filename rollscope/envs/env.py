"""An env written in JAX, and a batch of such envs under `vmap`."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree, Real, Shaped

from rollscope.core.errors import InputError
from rollscope.envs.types import Action, EnvState, Obs
from rollscope.envs.vector import BaseEnv, Outcome, VectorEnv, along, where_env
from rollscope.reducers.tree import Tree


class Step(struct.PyTreeNode):
    """What one action leads to. With `agents`, all but `state`, `metrics` and `task_id` lead with their axis.

    Attributes:
        obs: The true next observation, also at an episode's end.
        reward: A number, or a pytree of reward terms, which add up.
        truncated: For a time limit of the env's own.
        metrics: Any pytree, logged under `env/`.
        task_id: An integer, such as a level or a goal, by which returns are grouped.
    """

    state: EnvState
    obs: Obs
    reward: PyTree[Real[Array, "*agent"]]
    terminated: Shaped[ArrayLike, "*agent"]
    truncated: Shaped[ArrayLike, "*agent"] = False
    metrics: PyTree[Array] = None
    task_id: Int[Array, ""] | None = None


class Env(BaseEnv):
    """One env as pure functions. The trainer batches it, and owns the time limit and the reset.

    Attributes:
        max_steps: The time limit.
        costly_reset: Reset only on the steps on which an episode ends. A GPU then waits for the host at each
            step, which pays only where a reset takes as long as simulating physics.
    """

    max_steps: int | None = None
    costly_reset = False

    def reset(self, key: jax.Array) -> tuple[EnvState, Obs]:
        """Give a first state and its observation."""
        raise NotImplementedError

    def step(self, key: jax.Array, state: EnvState, action: jax.Array) -> Step:
        raise NotImplementedError

    def render(self, state: EnvState) -> np.ndarray:
        """Draw a uint8 frame shaped `[height, width, 3]`, on the host. An env need not have this."""
        raise NotImplementedError

    @property
    def can_render(self) -> bool:
        return type(self).render is not Env.render

    def vectorized(self, num_envs: int, seed: int, *, render: bool = False) -> VectorEnv:
        return Batched(self, num_envs)


class BatchState(struct.PyTreeNode):
    """`alive` marks the agents that have not finished their episode."""

    envs: EnvState
    elapsed: Int[Array, " env"]
    alive: Bool[Array, "env ..."]


class Batched(VectorEnv):
    """Steps many copies of an `Env`, and applies its time limit and its resets."""

    def __init__(self, env: Env, num_envs: int) -> None:
        super().__init__(env, num_envs)
        self._env = env

    def reset(self, key: jax.Array) -> tuple[BatchState, Obs]:
        states, obs = jax.vmap(self._env.reset)(jax.random.split(key, self.num_envs))
        state = BatchState(states, jnp.zeros(self.num_envs, jnp.int32), jnp.ones(self.batch_shape, bool))
        # Weak types would change in the first step, and compile the update a second time.
        return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf, (state, obs))

    def step(self, key: jax.Array, state: BatchState, action: Action) -> tuple[BatchState, Outcome]:
        keys = jax.random.split(key, self.num_envs)
        step = jax.vmap(self._env.step)(keys, state.envs, self.clipped(action))
        elapsed = state.elapsed + 1
        terminated, truncated = (
            jnp.broadcast_to(along(jnp.asarray(flag, bool), state.alive), self.batch_shape)
            for flag in (step.terminated, step.truncated)
        )
        if self._env.max_steps is not None:
            truncated |= along(elapsed >= self._env.max_steps, truncated)
        alive = state.alive & ~terminated & ~truncated
        ended = ~alive.reshape(self.num_envs, -1).any(axis=1)

        def with_resets(going_on: tuple[BatchState, Obs]) -> tuple[BatchState, Obs]:
            fresh = self.reset(jax.random.fold_in(key, self.num_envs))
            return where_env(ended, jax.tree.map_with_path(_keeping_scores, fresh, going_on), going_on)

        stepped = BatchState(step.state, elapsed, alive), step.obs
        going_on = jax.tree.map_with_path(_as_at_reset, stepped, jax.eval_shape(self.reset, key))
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


def unwrapped(state: EnvState) -> EnvState:
    """Return the state inside those of gymnax's or JaxMARL's wrappers."""
    while hasattr(state, "env_state"):
        state = state.env_state
    return state


def _logged_score(metrics: Tree) -> jax.Array | None:
    """Read what gymnax's `LogWrapper` has summed, inside any wrapper that changes the rewards."""
    if isinstance(metrics, Mapping) and {"returned_episode", "returned_episode_returns"} <= metrics.keys():
        return jnp.where(metrics["returned_episode"], metrics["returned_episode_returns"], jnp.nan)
    return None


def _keeping_scores(path: jax.tree_util.KeyPath, fresh: jax.Array, earlier: jax.Array) -> jax.Array:
    """Keep the last episode that a `LogWrapper` remembers, which a reset from outside would clear."""
    return earlier if getattr(path[-1], "name", "").startswith("returned_episode_") else fresh


def _as_at_reset(path: jax.tree_util.KeyPath, leaf: jax.Array, first: jax.ShapeDtypeStruct) -> jax.Array:
    """Cast a stepped value to its dtype after `reset`, unless that would drop its fraction."""
    if leaf.dtype == first.dtype and not leaf.weak_type:
        return leaf
    if jnp.issubdtype(leaf.dtype, jnp.floating) and not jnp.issubdtype(first.dtype, jnp.floating):
        inside = jax.tree_util.keystr(path[1:]).removeprefix(".envs")
        name = ("state", "obs")[getattr(path[0], "idx", 0)] + inside
        raise InputError(f"The env's {name} is {first.dtype} after `reset` and {leaf.dtype} after `step`.")
    return leaf.astype(first.dtype)
