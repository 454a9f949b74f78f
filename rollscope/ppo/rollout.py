"""Acting in the envs, and the advantages of what happened."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from rollscope.envs.types import Action, EnvState, Memory, Obs
from rollscope.envs.vector import Outcome, VectorEnv, where_env
from rollscope.ppo.policy import Policy, unflattened
from rollscope.reducers.tree import Tree


class Position(struct.PyTreeNode):
    """Where acting left off. `obs` and `memory` are flat: a row for each agent of each env."""

    envs: EnvState
    obs: Obs
    memory: Memory


class Experience(struct.PyTreeNode):
    """`[time, row, ...]` arrays, but for `outcome`, which keeps the envs' own shape.

    Attributes:
        final_value: Of the true final observation, where a time limit ended the episode.
    """

    obs: Obs
    action: Action
    log_prob: Float[Array, "time row"]
    value: Float[Array, "time row"]
    final_value: Float[Array, "time row"]
    net_metrics: PyTree[Shaped[Array, "time ..."]]
    outcome: Outcome


def as_rows(tree: Tree, envs: VectorEnv) -> Tree:
    """Merge the axes of envs and agents into one."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(envs.batch_shape) :]), tree)


def collect(
    envs: VectorEnv, policy: Policy, position: Position, key: jax.Array, length: int
) -> tuple[Position, Experience]:
    def step(position: Position, keys: jax.Array) -> tuple[Position, tuple[Experience, tuple[Obs, Memory]]]:
        distribution, value, memory, sown = policy.predict(policy.normalize(position.obs), position.memory)
        action = distribution.sample(seed=keys[0])
        state, outcome = envs.step(keys[1], position.envs, unflattened(action, envs.batch_shape))
        final = (as_rows(outcome.final_obs, envs), memory)
        memory = memory_after_restarts(policy, memory, restarts(outcome).ravel())
        kept = outcome.replace(obs=None, final_obs=None)
        log_prob = distribution.log_prob(action).reshape(value.shape)
        experience = Experience(position.obs, action, log_prob, value, jnp.zeros_like(value), sown, kept)
        return Position(state, as_rows(outcome.obs, envs), memory), (experience, final)

    def final_values(finals: tuple[Obs, Memory]) -> jax.Array:
        return lax.map(lambda final: policy.predict(policy.normalize(final[0]), final[1]).value, finals)

    position, steps = lax.scan(step, position, jax.random.split(key, (length, 2)))
    experience, finals = steps
    # Once a rollout, since a GPU waits for the host at each `cond`.
    final_value = lax.cond(
        experience.outcome.truncated.any(), final_values, lambda _: experience.final_value, finals
    )
    return position, experience.replace(final_value=final_value)


def restarts(outcome: Outcome) -> jax.Array:
    """Mark where the next step starts anew: after an end, a dummy step, or an agent's death."""
    done = outcome.terminated | outcome.truncated
    return done if outcome.valid is None else done | ~outcome.valid


def memory_after_restarts(policy: Policy, memory: Memory, restart: jax.Array) -> Memory:
    return None if memory is None else where_env(restart, policy.initial_memory(restart.shape), memory)


def advantages(
    reward: Float[Array, "time row"],
    value: Float[Array, "time row"],
    next_value: Float[Array, "time row"],
    terminated: Bool[Array, "time row"],
    restart: Bool[Array, "time row"],
    gamma: float,
    gae_lambda: float,
) -> Float[Array, "time row"]:
    """Compute generalised advantage estimates. `next_value` is that of the true next observation."""
    errors = reward + gamma * jnp.where(terminated, 0, next_value) - value

    def step(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = now[0] + gamma * gae_lambda * jnp.where(now[1], 0, later)
        return advantage, advantage

    return lax.scan(step, jnp.zeros_like(errors[0]), (errors, restart), reverse=True)[1]
