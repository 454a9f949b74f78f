"""PPO's clipped objective."""

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jax import lax
from jaxtyping import Array, Bool, Float

from rollscope.core.signals import Minibatch
from rollscope.envs.types import Action, Memory, Obs
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.policy import Policy
from rollscope.ppo.rollout import memory_after_restarts


class Batch(struct.PyTreeNode):
    """`[sample, ...]` arrays, or if recurrent `[row, time, ...]` with each row's first `memory`."""

    obs: Obs
    action: Action
    log_prob: Float[Array, "*sample"]
    advantage: Float[Array, "*sample"]
    value_target: Float[Array, "*sample"]
    valid: Bool[Array, "*sample"] | None
    restart: Bool[Array, "*sample"] | None = None
    memory: Memory = None


def _replayed(policy: Policy, batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Compute the present log-probability, entropy and value of each sample."""

    def step(memory: Memory, batch: Batch) -> tuple[Memory, tuple[jax.Array, jax.Array, jax.Array]]:
        distribution, value, memory, _ = policy.predict(batch.obs, memory)
        log_prob, entropy = distribution.log_prob(batch.action), distribution.entropy()
        memory = None if batch.restart is None else memory_after_restarts(policy, memory, batch.restart)
        return memory, (log_prob.reshape(value.shape), entropy.reshape(value.shape), value)

    if batch.memory is None:
        return step(None, batch)[1]
    by_time = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch.replace(memory=None))
    return jax.tree.map(jnp.transpose, lax.scan(step, batch.memory, by_time)[1])


def ppo_loss(
    params: nnx.State,
    policy: Policy,
    batch: Batch,
    clip_range: jax.Array,
    entropy_weight: jax.Array,
    config: PPOConfig,
) -> tuple[jax.Array, Minibatch]:
    def mean(values: jax.Array) -> jax.Array:
        if batch.valid is None:
            return values.mean()
        return jnp.where(batch.valid, values, 0).sum() / jnp.maximum(batch.valid.sum(), 1)

    log_prob, entropy, value = _replayed(policy.replace(params=params), batch)
    advantage = batch.advantage
    if config.normalize_advantages:
        advantage -= mean(advantage)
        advantage /= jnp.sqrt(mean(advantage**2)) + 1e-8
    log_ratio = log_prob - batch.log_prob
    ratio = jnp.exp(log_ratio)
    losses = {
        "actor": -mean(
            jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip_range, 1 + clip_range) * advantage)
        ),
        "critic": 0.5 * mean((value - batch.value_target) ** 2),
        "regularization": -entropy_weight * mean(entropy),
    }
    total = losses["actor"] + config.critic_weight * losses["critic"] + losses["regularization"]
    return total, Minibatch(
        losses=losses,
        log_ratio=log_ratio,
        clip_range=clip_range,
        entropy=entropy,
        value=value,
        value_target=batch.value_target,
        valid=batch.valid,
        advantage=advantage,
        log_prob=log_prob,
        old_value=batch.value_target - batch.advantage,
    )
