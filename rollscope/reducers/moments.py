"""Count, mean, spread and extremes that merge exactly."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from rollscope.reducers.counter import Counter
from rollscope.reducers.kernels import Kind, keys_of, neutral, reduce_together, values_of
from rollscope.reducers.reducer import Reducer

_BLOCK, _FEW_BLOCKS = 512, 64


class Moments(Reducer):
    """Statistics of the finite, unmasked values of each row. All zeros means no values.

    The centred second moment is kept as its root, `std`, which fits in float32 whenever the values do.
    """

    count: Counter
    nonfinite: Counter
    mean: jax.Array
    std: jax.Array
    min: jax.Array
    max: jax.Array

    @classmethod
    def of(cls, rows: jax.Array, mask: jax.Array | None = None) -> Self:
        """Reduce the last axis."""
        return cls._of_one(rows, mask) if rows.shape[-1] == 1 else cls._from_sums(*_sums(rows, mask))

    @classmethod
    def of_many(cls, stacks: Sequence[tuple[jax.Array, jax.Array | None]]) -> Self:
        """One row of moments for each row of each `(rows, mask)`."""
        if len(stacks) == 1:
            return cls.of(*stacks[0])
        return cls._from_sums(*map(jnp.concatenate, zip(*(_sums(*stack) for stack in stacks), strict=True)))

    @classmethod
    def _of_one(cls, rows: jax.Array, mask: jax.Array | None) -> Self:
        """A minibatch gives one value a row, many times an update, so this shortcut pays."""
        value = rows[..., 0].astype(float)
        present = jnp.broadcast_to(True if mask is None else mask, rows.shape)[..., 0]
        used = present & jnp.isfinite(value)
        value = jnp.where(used, value, 0)
        return cls(Counter.of(used), Counter.of(present & ~used), value, jnp.zeros_like(value), value, value)

    @classmethod
    def _from_sums(cls, *sums: jax.Array) -> Self:
        count, present, low, high, rough_mean, offsets, squares = sums
        scale, size = _scale(low, high), jnp.maximum(count, 1)
        low, high = jnp.where(count > 0, low, 0), jnp.where(count > 0, high, 0)
        # The second pass also measured the rounding error of the first, which is taken out here.
        error = offsets / size
        mean = jnp.clip(rough_mean + error * scale, low, high)
        std = jnp.where(low < high, jnp.sqrt(jnp.maximum(squares / size - error**2, 0)) * scale, 0)
        return cls(Counter.of(count), Counter.of(present - count), mean, std, low, high)

    def merge(self, other: Self) -> Self:
        """The moments of both sets of values together (Chan, Golub and LeVeque's update)."""
        ours, theirs = self.count.approximate(), other.count.approximate()
        total = jnp.maximum(ours + theirs, 1)
        our_share, their_share = ours / total, theirs / total
        half_gap = other.mean / 2 - self.mean / 2
        within = jnp.hypot(jnp.sqrt(our_share) * self.std, jnp.sqrt(their_share) * other.std)
        between = 2 * jnp.sqrt(our_share * their_share) * half_gap

        def either(both: jax.Array, only_ours: jax.Array, only_theirs: jax.Array) -> jax.Array:
            return jnp.where(ours == 0, only_theirs, jnp.where(theirs == 0, only_ours, both))

        # Stepping from the larger set's mean rounds least.
        mean = jnp.where(
            ours >= theirs, self.mean + 2 * their_share * half_gap, other.mean - 2 * our_share * half_gap
        )
        return self.replace(
            count=self.count + other.count,
            nonfinite=self.nonfinite + other.nonfinite,
            mean=either(mean, self.mean, other.mean),
            std=either(jnp.hypot(within, between), self.std, other.std),
            min=either(jnp.minimum(self.min, other.min), self.min, other.min),
            max=either(jnp.maximum(self.max, other.max), self.max, other.max),
        )


def _sums(rows: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, ...]:
    """Two passes over the last axis: for counts, extremes and a rough mean; then for the offsets from it."""
    shrink = 2.0 ** -rows.shape[-1].bit_length()  # so that the sum cannot overflow
    present = _in_blocks(jnp.broadcast_to(True if mask is None else mask, rows.shape))
    rows = _in_blocks(rows.astype(float))
    used, keys = present & jnp.isfinite(rows), keys_of(rows)
    kinds: tuple[Kind, ...] = ("sum", "min", "max", "sum")
    terms = [
        jnp.where(used, term, neutral(kind, term.dtype))
        for kind, term in zip(kinds, (jnp.int32(1), keys, keys, rows * shrink), strict=True)
    ]
    count, low, high, total = _over_blocks(kinds, reduce_together(kinds, terms))
    low, high = values_of(low), values_of(high)
    rough_mean, inverse = total / (jnp.maximum(count, 1) * shrink), 1 / _scale(low, high)
    offsets = jnp.where(used, rows * inverse[..., None, None] - (rough_mean * inverse)[..., None, None], 0)
    # A kernel takes one sum of floats, and only beside an integer that is used, so this counts again.
    offered, linear = reduce_together(["sum"] * 2, [present.astype(jnp.int32), offsets])
    count, squares = reduce_together(["sum"] * 2, [used.astype(jnp.int32), offsets**2])
    count, offered, linear, squares = _over_blocks(["sum"] * 4, [count, offered, linear, squares])
    return count, offered, low, high, rough_mean, linear, squares


def _in_blocks(rows: jax.Array) -> jax.Array:
    """The last axis as two, padded with zeros. A sum of sums rounds far less than one long sum."""
    size = rows.shape[-1]
    block = min(size, _BLOCK)
    if size % block:  # fused into a pass, the padding would keep it from being vectorised
        rows = lax.optimization_barrier(jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -size % block)]))
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // block, block)


def _over_blocks(kinds: Sequence[Kind], partials: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Separate reductions take longer to compile, but add in a tree, which many blocks need."""
    if partials[0].shape[-1] <= _FEW_BLOCKS:
        return reduce_together(kinds, partials)
    return [getattr(jnp, kind)(partial, axis=-1) for kind, partial in zip(kinds, partials, strict=True)]


def _scale(low: jax.Array, high: jax.Array) -> jax.Array:
    """A power of two, which divides without rounding, that keeps squares from overflowing or vanishing."""
    size = jnp.maximum(-low, high)
    big, small = (2.0**80, 2.0**-80) if size.dtype == jnp.float32 else (2.0**600, 2.0**-600)
    return jnp.where(size > big**0.5, big, jnp.where(size < small**0.5, small, 1)).astype(size.dtype)
