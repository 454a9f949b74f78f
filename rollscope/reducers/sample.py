"""A fixed-size store of values, from which percentiles and histograms are read."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

MIN_CAPACITY = 32_768
"""The rank of a uniform sample's median has a standard error of 0.28 points at this size."""

_SMALL_CHUNK = 512


class Sample(struct.PyTreeNode):
    """Every value until the store is full, and a uniform sample of them from then on (Vitter's R).

    Attributes:
        values: `[series, capacity]`. Non-finite entries do not count.
        seen: How many entries were offered. Only the first `seen` slots are in use.
        chunk: How many slots are read at a time, so that a nearly empty store is cheap to read.
    """

    values: jax.Array
    seen: jax.Array
    chunk: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, rows: jax.Array) -> Self:
        """Exactly these `[series, n]` values, with no room for more."""
        return cls(rows.astype(float), jnp.uint32(rows.shape[1]), rows.shape[1])

    @classmethod
    def empty(cls, series: int, batch: int, masked: bool) -> Self:
        """With room for at least one whole batch, so that a report of one update is exact."""
        chunk = _SMALL_CHUNK if masked else max(batch, _SMALL_CHUNK)
        capacity = -(-max(batch, MIN_CAPACITY) // chunk) * chunk
        return cls(jnp.zeros((series, capacity), float), jnp.uint32(0), chunk)

    def add(self, rows: jax.Array, mask: jax.Array | None = None) -> Self:
        """Offer `[series, n]` values. Columns that are masked in every series take no room."""
        capacity, batch = self.values.shape[1], rows.shape[1]
        if mask is not None or not _SMALL_CHUNK <= batch <= capacity:
            return self._sampled(rows, mask)

        def appended(sample: Self) -> Self:
            values = lax.dynamic_update_slice_in_dim(sample.values, rows, sample.seen, axis=1)
            return sample.replace(values=values, seen=sample.seen + batch)

        return lax.cond(self.seen <= capacity - batch, appended, lambda full: full._sampled(rows, None), self)

    def _sampled(self, rows: jax.Array, mask: jax.Array | None) -> Self:
        capacity, batch = self.values.shape[1], rows.shape[1]
        if mask is None:
            offered, order = jnp.ones(batch, bool), jnp.arange(1, batch + 1, dtype=jnp.uint32)
        else:
            rows = jnp.where(mask, rows, jnp.nan)
            offered = mask.any(axis=0)
            order = jnp.cumsum(offered, dtype=jnp.uint32)
        arrival = self.seen + order
        drawn = (_scramble(arrival) * 2.0**-32 * arrival).astype(jnp.uint32)
        slot = jnp.where(offered, jnp.where(arrival <= capacity, arrival - 1, drawn), capacity)
        values = self.values.at[:, jnp.minimum(slot, capacity)].set(rows, mode="drop")
        return self.replace(values=values, seen=jnp.minimum(arrival[-1], jnp.uint32(2**32 - 1 - batch)))

    def emptied(self) -> Self:
        return self.replace(seen=jnp.zeros_like(self.seen))

    def tally(self, bin_of: Callable[[jax.Array], jax.Array], bins: int) -> jax.Array:
        """Count each series' values by bin, giving `[series, bins]`. A negative bin means none."""
        series, capacity = self.values.shape
        starts = jnp.arange(series, dtype=jnp.int32)[:, None] * bins
        filled = jnp.minimum(self.seen, capacity).astype(jnp.int32)

        def add_chunk(index: jax.Array | int, counts: jax.Array) -> jax.Array:
            first = index * self.chunk
            values = lax.dynamic_slice_in_dim(self.values, first, self.chunk, axis=1)
            chosen = bin_of(values)
            used = (chosen >= 0) & jnp.isfinite(values) & (jnp.arange(self.chunk) < filled - first)
            slots = jnp.where(used, starts + chosen, -1)
            return counts.at[slots.ravel()].add(1, mode="drop", wrap_negative_indices=False)

        # zeros_like keeps the values' varying axes, which a loop under shard_map insists on.
        counts = jnp.zeros_like(self.values, jnp.int32, shape=series * bins)
        if self.chunk == capacity:
            return add_chunk(0, counts).reshape(series, bins)
        return lax.fori_loop(0, -(-filled // self.chunk), add_chunk, counts).reshape(series, bins)


def _scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: random enough to sample with, and it needs no key from training."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)
