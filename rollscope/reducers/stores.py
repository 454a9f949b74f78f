"""Stores of a fixed number of values, from which percentiles and histograms are read."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rollscope.reducers.kernels import MASKED, NONFINITE, Keys
from rollscope.reducers.reducer import Reducer

MOST_VALUES = 32_768
"""The rank of a uniform sample's median has a standard error of 0.28 points at this size."""

_SMALL_BATCH = 512
_MAX_SEEN = np.uint32(2**32 - 2**28)  # so that one more batch cannot wrap


class Store(Reducer):
    """Every value until the store is full, and a uniform sample of them from then on (Vitter's R).

    Attributes:
        keys: A slot that is not in use is `MASKED`.
        seen: How many entries were offered.
        ends: The store was made for batches whose parts end at these columns.
        dense: Whether such a batch is large and has no mask, so that it is best taken whole.
    """

    keys: Keys
    seen: jax.Array
    ends: tuple[int, ...] = struct.field(pytree_node=False)
    dense: bool = struct.field(pytree_node=False)

    @classmethod
    def of(cls, parts: Sequence[Keys], masked: bool) -> Self:
        """Hold exactly these keys, side by side, with no free slot."""
        ends = tuple(accumulate(part.shape[1] for part in parts))
        return cls(
            jnp.concatenate(parts, 1), jnp.uint32(ends[-1]), ends, ends[-1] >= _SMALL_BATCH and not masked
        )

    @property
    def batch(self) -> int:
        return self.ends[-1]

    def with_capacity(self, least: int) -> Self:
        """Make an empty store for at least that many values, and for a whole batch."""
        capacity = -(-least // self.batch) * self.batch if self.dense else max(self.batch, least)
        return self.replace(
            keys=jnp.zeros_like(self.keys, shape=(len(self.keys), capacity)), seen=jnp.zeros_like(self.seen)
        )

    def merge(self, later: Self) -> Self:
        """Offer the values that `later` holds."""
        whole = self.dense and later.dense and later.keys.shape[1] == later.batch == self.batch
        keys, seen = self._with_batch(later) if whole else self._with_columns(later.keys)
        return self.replace(keys=keys, seen=jnp.minimum(seen, _MAX_SEEN))

    def _with_batch(self, later: Self) -> tuple[jax.Array, jax.Array]:
        """Offer a whole batch. Each position is a reservoir of its own, so nothing is scattered."""
        series, capacity = self.keys.shape
        # After batches of other sizes, the rest of a begun row of slots is given up.
        aligned = (self.seen + (self.batch - 1)) // self.batch * self.batch
        seen = jnp.where(self.seen < capacity, aligned, self.seen) + self.batch
        keys, offered = self.keys, later.keys
        rows = np.arange(0, capacity, self.batch, dtype=np.uint32)[:, None]
        if len(rows) > 1:
            keys, offered = keys.reshape(series, -1, self.batch), offered[:, None]
        for start, stop in pairwise((0, *later.ends)):  # in place, so that no parts are joined in memory
            slots = _slot(seen, capacity, seeds=self.seen + jnp.arange(start, stop, dtype=jnp.uint32))
            chosen = (slots - rows < self.batch) & (later.seen > 0)
            part = jnp.where(chosen, offered[..., start:stop], keys[..., start:stop])
            keys = jax.lax.dynamic_update_slice_in_dim(keys, part, start, axis=keys.ndim - 1)
        return keys.reshape(series, capacity), jnp.where(later.seen > 0, seen, self.seen)

    def _with_columns(self, keys: Keys) -> tuple[jax.Array, jax.Array]:
        """Offer the columns in which some value counts."""
        capacity, offered = self.keys.shape[1], keys.max(axis=0, initial=MASKED) > NONFINITE
        arrival = self.seen + jnp.cumsum(offered, dtype=jnp.uint32)
        slot = jnp.where(offered, jnp.minimum(_slot(arrival, capacity, seeds=arrival), capacity), capacity)
        return self.keys.at[:, slot].set(keys, mode="drop"), arrival[-1]


class Latest(Store):
    """The values of the latest observation alone."""

    def with_capacity(self, least: int) -> Self:
        return super().with_capacity(1)

    def merge(self, later: Self) -> Self:
        size, offered = self.keys.shape[1], later.keys
        if offered.shape[1] > size:  # the signal is larger than its example
            offered = offered[:, np.sort(np.random.default_rng(0).choice(offered.shape[1], size, False))]
        offered = jnp.pad(offered, [(0, 0), (0, size - offered.shape[1])], constant_values=MASKED)
        return self.replace(keys=jnp.where(later.seen > 0, offered, self.keys), seen=self.seen | later.seen)


def _slot(arrival: jax.Array, capacity: int, seeds: jax.Array) -> jax.Array:
    """Choose the slot of the `arrival`-th entry, counting from one. From `capacity` up, it is dropped."""
    drawn = (_scramble(seeds) * 2.0**-32 * arrival).astype(jnp.uint32)
    return jnp.where(arrival <= capacity, arrival - 1, drawn)


def _scramble(bits: jax.Array) -> jax.Array:
    """Hash with MurmurHash3's finaliser, which is random enough to sample with and needs no key."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)
