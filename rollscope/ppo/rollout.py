"""Acting in the envs, and the advantages of what happened."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from rollscope.envs.vector import Outcome, VectorEnv, where_env
from rollscope.ppo.policy import Policy


class Position(struct.PyTreeNode):
    """Where acting left off. `obs` and `memory` are flat: a row for each agent of each env."""

    envs: Any
    obs: Any
    memory: Any


class Experience(struct.PyTreeNode):
    """`[time, row, ...]` arrays, but for `outcome`, which keeps the envs' own shape.

    Attributes:
        final_value: Of the true final observation, where a time limit ended the episode.
    """

    obs: Any
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    final_value: jax.Array
    net_metrics: Any
    outcome: Outcome


def as_rows(tree: Any, envs: VectorEnv) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(envs.batch_shape) :]), tree)


def start(envs: VectorEnv, key: jax.Array) -> Position:
    state, obs = envs.reset(key)
    return Position(state, as_rows(obs, envs), None)


def collect(
    envs: VectorEnv, policy: Policy, position: Position, key: jax.Array, length: int
) -> tuple[Position, Experience]:
    def step(position: Position, keys: jax.Array) -> tuple[Position, Experience]:
        distribution, value, memory, net_metrics = policy.predict(
            policy.normalize(position.obs), position.memory
        )
        action = distribution.sample(seed=keys[0])
        state, outcome = envs.step(
            keys[1], position.envs, action.reshape(envs.batch_shape + action.shape[1:])
        )
        final_value = lax.cond(
            outcome.truncated.any(),
            lambda: policy.predict(policy.normalize(as_rows(outcome.final_obs, envs)), memory).value,
            lambda: jnp.zeros_like(value),
        )
        memory = forgetting(policy, memory, restarts(outcome).ravel())
        kept = outcome.replace(obs=None, final_obs=None)
        log_prob = distribution.log_prob(action).reshape(value.shape)
        experience = Experience(position.obs, action, log_prob, value, final_value, net_metrics, kept)
        return Position(state, as_rows(outcome.obs, envs), memory), experience

    return lax.scan(step, position, jax.random.split(key, (length, 2)))


def restarts(outcome: Outcome) -> jax.Array:
    """Where the next step owes nothing to this one: after an end, a dummy step, or an agent's death."""
    done = outcome.terminated | outcome.truncated
    return done if outcome.valid is None else done | ~outcome.valid


def forgetting(policy: Policy, memory: Any, restart: jax.Array) -> Any:
    return None if memory is None else where_env(restart, policy.initial_memory(restart.shape), memory)


def advantages(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    restart: jax.Array,
    gamma: float,
    gae_lambda: float,
) -> jax.Array:
    """Generalised advantage estimation. `next_value` is of the true next observation."""
    errors = reward + gamma * jnp.where(terminated, 0, next_value) - value

    def step(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = now[0] + gamma * gae_lambda * jnp.where(now[1], 0, later)
        return advantage, advantage

    return lax.scan(step, jnp.zeros_like(errors[0]), (errors, restart), reverse=True)[1]
