"""A fixed-size store of values, from which percentiles and histograms are read."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.custom_batching import custom_vmap

from rollscope.reducers.kernels import keys_of, neutral

MIN_CAPACITY = 32_768
"""The rank of a uniform sample's median has a standard error of 0.28 points at this size."""

_SMALL_CHUNK = 512
_MAX_SEEN = np.uint32(2**32 - 2**28)  # so that one more batch cannot wrap


class Sample(struct.PyTreeNode):
    """Every value until the store is full, and a uniform sample of them from then on (Vitter's R).

    Attributes:
        keys: `[series, capacity]`: the `keys_of` the values. One that does not count is `absent`.
        seen: How many entries were offered. Only the first `seen` slots are in use.
        chunk: How many slots are read at a time, so that a nearly empty store is cheap to read.
    """

    keys: jax.Array
    seen: jax.Array
    chunk: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, rows: jax.Array, mask: jax.Array | None = None) -> Self:
        """Exactly these `[series, n]` values, with no room for more."""
        return cls(_finite_keys(rows, mask), jnp.uint32(rows.shape[1]), rows.shape[1])

    @classmethod
    def empty(cls, series: int, batch: int, masked: bool) -> Self:
        """With room for at least one whole batch, so that a report of one update is exact."""
        chunk = max(batch // 16 if masked else batch, _SMALL_CHUNK)
        capacity = -(-max(batch, MIN_CAPACITY) // chunk) * chunk
        return cls(keys_of(jnp.zeros((series, capacity), float)), jnp.uint32(0), chunk)

    @property
    def absent(self) -> np.ndarray:
        """Above the key of every finite value."""
        return neutral("min", self.keys.dtype)

    def add(self, rows: jax.Array, mask: jax.Array | None = None) -> Self:
        """Offer `[series, n]` values. Columns that are masked in every series take no room."""
        keys = _finite_keys(rows, mask)
        if mask is None and keys.shape[1] == self.chunk:
            return self._with_chunk(keys)
        return self._with_columns(keys, None if mask is None else mask.any(axis=0))

    def _with_chunk(self, keys: jax.Array) -> Self:
        """Each position in a chunk is a reservoir of its own, so that nothing has to be scattered."""
        series, capacity = self.keys.shape
        slots = jnp.arange(capacity, dtype=jnp.uint32).reshape(-1, self.chunk)
        # After batches of other sizes, the rest of a begun chunk is given up.
        aligned = (self.seen + (self.chunk - 1)) // self.chunk * self.chunk
        seen = jnp.where(self.seen < capacity, aligned, self.seen) + self.chunk
        chosen = _slot(seen, capacity, luck=self.seen + slots[0]) - slots[:, :1] < self.chunk
        kept = jnp.where(slots < self.seen, self.keys.reshape(series, *slots.shape), self.absent)
        return self._holding(jnp.where(chosen, keys[:, None], kept).reshape(series, capacity), seen)

    def _with_columns(self, keys: jax.Array, offered: jax.Array | None) -> Self:
        capacity, batch = self.keys.shape[1], keys.shape[1]
        if offered is None:
            offered, order = jnp.ones(batch, bool), jnp.arange(1, batch + 1, dtype=jnp.uint32)
        else:
            order = jnp.cumsum(offered, dtype=jnp.uint32)
        arrival = self.seen + order
        slot = jnp.where(offered, jnp.minimum(_slot(arrival, capacity, luck=arrival), capacity), capacity)
        return self._holding(self.keys.at[:, slot].set(keys, mode="drop"), arrival[-1])

    def _holding(self, keys: jax.Array, seen: jax.Array) -> Self:
        return self.replace(keys=keys, seen=jnp.minimum(seen, _MAX_SEEN))

    def emptied(self) -> Self:
        return self.replace(seen=jnp.zeros_like(self.seen))

    def fold(self, absorb: Callable[[Any, jax.Array], Any], start: Any) -> Any:
        """`absorb(so_far, keys)` over the `[series, chunk]` blocks that are in use."""
        capacity = self.keys.shape[1]
        filled = jnp.minimum(self.seen, capacity).astype(jnp.int32)

        def step(index: jax.Array | int, so_far: Any) -> Any:
            first = index * self.chunk
            keys = lax.dynamic_slice_in_dim(self.keys, first, self.chunk, axis=1)
            in_use = jnp.arange(self.chunk, dtype=jnp.int32) < filled - jnp.int32(first)
            return absorb(so_far, jnp.where(in_use, keys, self.absent))

        if self.chunk == capacity:
            return step(0, start)
        return lax.fori_loop(0, _largest(-(-filled // self.chunk)), step, start)


def _finite_keys(rows: jax.Array, mask: jax.Array | None) -> jax.Array:
    keys = keys_of(rows.astype(float))
    counts = jnp.isfinite(rows) if mask is None else jnp.isfinite(rows) & mask
    return jnp.where(counts, keys, neutral("min", keys.dtype))


def _slot(arrival: jax.Array, capacity: int, luck: jax.Array) -> jax.Array:
    """Where the `arrival`-th entry goes, counting from one. At `capacity` or beyond, it is dropped."""
    drawn = (_scramble(luck) * 2.0**-32 * arrival).astype(jnp.uint32)
    return jnp.where(arrival <= capacity, arrival - 1, drawn)


def _scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: random enough to sample with, and it needs no key from training."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)


@custom_vmap
def _largest(count: jax.Array) -> jax.Array:
    """One number for all seeds. A loop whose length differed among them would gather instead of slicing."""
    return count


_largest.def_vmap(lambda size, batched, counts: (_largest(counts.max(axis=0)), False))
