"""Running scales for observations and rewards."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from rollscope.envs.types import Obs
from rollscope.reducers.counter import Counter
from rollscope.reducers.moments import Moments

_LIMIT = 10.0


class Normalizer(struct.PyTreeNode):
    """The moments of each feature of each floating leaf. Other leaves, and `action_mask`, pass through."""

    moments: tuple[Moments | None, ...]

    @classmethod
    def of(cls, batch: Obs) -> Self:
        """Make a normaliser that has seen nothing, for trees like this `[batch, ...]` one."""

        def empty(leaf: jax.Array) -> Moments:
            count, zeros = Counter.of(jnp.zeros(leaf.shape[1:], int)), jnp.zeros(leaf.shape[1:], float)
            return Moments(count, count, zeros, zeros, zeros, zeros)

        def scaled(path: jax.tree_util.KeyPath, leaf: jax.Array) -> bool:
            is_mask = jax.tree_util.keystr(path[:1], simple=True) == "action_mask"
            return jnp.issubdtype(leaf.dtype, jnp.floating) and not is_mask

        leaves = jax.tree.leaves_with_path(batch)
        return cls(tuple(empty(leaf) if scaled(path, leaf) else None for path, leaf in leaves))

    def updated(self, batch: Obs, valid: jax.Array | None) -> Self:
        pairs = zip(self.moments, jax.tree.leaves(batch), strict=True)
        return self.replace(
            moments=tuple(
                old and old.merge(Moments.of(jnp.moveaxis(leaf, 0, -1), valid)) for old, leaf in pairs
            )
        )

    def __call__(self, batch: Obs, *, center: bool = True) -> Obs:
        def standardised(leaf: jax.Array, moments: Moments) -> jax.Array:
            scaled = (leaf - moments.mean * center) / jnp.where(moments.std > 1e-6, moments.std, 1)
            return jnp.clip(scaled, -_LIMIT, _LIMIT).astype(leaf.dtype)

        leaves, structure = jax.tree.flatten(batch)
        pairs = zip(leaves, self.moments, strict=True)
        return jax.tree.unflatten(
            structure, [standardised(leaf, moments) if moments else leaf for leaf, moments in pairs]
        )


class RewardScale(struct.PyTreeNode):
    """Divides rewards by the deviation of the discounted return so far."""

    discounted: jax.Array
    normalizer: Normalizer

    @classmethod
    def of(cls, batch: int) -> Self:
        return cls(jnp.zeros(batch, float), Normalizer.of(jnp.zeros(batch, float)))

    def scaled(
        self, reward: jax.Array, done: jax.Array, valid: jax.Array | None, gamma: float
    ) -> tuple[Self, jax.Array]:
        def accumulate(
            discounted: jax.Array, step: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            discounted = gamma * discounted + step[0]
            return jnp.where(step[1], 0, discounted), discounted

        discounted, returns = lax.scan(accumulate, self.discounted, (reward, done))
        normalizer = self.normalizer.updated(returns.ravel(), None if valid is None else valid.ravel())
        return self.replace(discounted=discounted, normalizer=normalizer), normalizer(reward, center=False)
