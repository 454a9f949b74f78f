"""The action distributions. Any object with their four methods will do, such as distrax's."""

import math
from functools import reduce
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import struct

from rollscope.envs.types import Action

__all__ = ["Categorical", "Gaussian", "Joint", "MultiCategorical"]

_FEW_ACTIONS = 4
"""On a CPU, a reduction over so short an axis takes several times as long as its terms one by one."""


class Distribution(Protocol):
    def sample(self, *, seed: jax.Array) -> Action: ...
    def mode(self) -> Action: ...
    def log_prob(self, action: Action) -> jax.Array: ...
    def entropy(self) -> jax.Array: ...


class Categorical(struct.PyTreeNode):
    """Over the last axis of `logits`. A logit of `-inf` forbids its action."""

    logits: jax.Array

    def sample(self, *, seed: jax.Array) -> jax.Array:
        return jax.random.categorical(seed, self.logits)

    def mode(self) -> jax.Array:
        return self.logits.argmax(axis=-1)

    def log_prob(self, action: jax.Array) -> jax.Array:
        chosen = action[..., None] == jnp.arange(self.logits.shape[-1])
        return _sum(jnp.where(chosen, self._log_probs(), 0))

    def entropy(self) -> jax.Array:
        log_probs = self._log_probs()
        return -_sum(jnp.exp(log_probs) * jnp.where(jnp.isneginf(log_probs), 0, log_probs))

    def _log_probs(self) -> jax.Array:
        if self.logits.shape[-1] > _FEW_ACTIONS:
            return jax.nn.log_softmax(self.logits)
        top = jax.lax.stop_gradient(reduce(jnp.maximum, jnp.unstack(self.logits, axis=-1)))
        shifted = self.logits - top[..., None]
        return shifted - jnp.log(_sum(jnp.exp(shifted)))[..., None]


def _sum(terms: jax.Array) -> jax.Array:
    if terms.shape[-1] > _FEW_ACTIONS:
        return terms.sum(axis=-1)
    return reduce(jnp.add, jnp.unstack(terms, axis=-1))


class Gaussian(struct.PyTreeNode):
    """Independent in each dimension after the first, which is the batch. `log_std` broadcasts."""

    mean: jax.Array
    log_std: jax.Array

    def sample(self, *, seed: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(seed, self.mean.shape, self.mean.dtype)

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        distance = (action - self.mean) * jnp.exp(-self.log_std)
        return self._total(-0.5 * distance**2 - self.log_std - 0.5 * math.log(math.tau))

    def entropy(self) -> jax.Array:
        return self._total(self.log_std + 0.5 * math.log(math.tau * math.e))

    def _total(self, terms: jax.Array) -> jax.Array:
        return jnp.broadcast_to(terms, self.mean.shape).reshape(len(self.mean), -1).sum(axis=1)


class MultiCategorical(Categorical):
    """Independent choices along the axes between the batch and the last."""

    def log_prob(self, action: jax.Array) -> jax.Array:
        return super().log_prob(action).reshape(len(self.logits), -1).sum(axis=1)

    def entropy(self) -> jax.Array:
        return super().entropy().reshape(len(self.logits), -1).sum(axis=1)


class Joint(struct.PyTreeNode):
    """Independent distributions by name, over dicts of actions."""

    parts: dict[str, Distribution]

    def sample(self, *, seed: jax.Array) -> dict[str, Action]:
        keys = dict(zip(sorted(self.parts), jax.random.split(seed, len(self.parts)), strict=True))
        return {name: part.sample(seed=keys[name]) for name, part in self.parts.items()}

    def mode(self) -> dict[str, Action]:
        return {name: part.mode() for name, part in self.parts.items()}

    def log_prob(self, action: dict[str, Action]) -> jax.Array:
        return jnp.stack([part.log_prob(action[name]) for name, part in self.parts.items()]).sum(axis=0)

    def entropy(self) -> jax.Array:
        return jnp.stack([part.entropy() for part in self.parts.values()]).sum(axis=0)
