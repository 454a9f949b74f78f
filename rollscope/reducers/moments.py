"""Count, mean, spread and extremes that merge exactly."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rollscope.reducers.counter import Counter
from rollscope.reducers.reducer import Reducer

_BLOCK, _SEPARATE_ABOVE = 256, 120_000
_MONOIDS = {"sum": (lax.add, 0), "min": (lax.min, np.inf), "max": (lax.max, -np.inf)}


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
        return cls._from_sums(*_sums(rows, mask))

    @classmethod
    def of_many(cls, stacks: Sequence[tuple[jax.Array, jax.Array | None]]) -> Self:
        """One row of moments for each row of each `(rows, mask)`."""
        return cls._from_sums(*map(jnp.concatenate, zip(*(_sums(*stack) for stack in stacks), strict=True)))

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
            return jnp.where(theirs == 0, only_ours, jnp.where(ours == 0, only_theirs, both))

        # Stepping from the larger set's mean rounds least.
        mean = jnp.where(
            ours >= theirs, self.mean + 2 * their_share * half_gap, other.mean - 2 * our_share * half_gap
        )
        return self.replace(
            count=self.count + other.count,
            nonfinite=self.nonfinite + other.nonfinite,
            mean=mean,
            std=jnp.hypot(within, between),
            min=either(jnp.minimum(self.min, other.min), self.min, other.min),
            max=either(jnp.maximum(self.max, other.max), self.max, other.max),
        )


def _sums(rows: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, ...]:
    """Two passes over the last axis: for counts, extremes and a rough mean; then for the offsets from it."""
    rows, size = rows.astype(float), rows.shape[-1]
    present = jnp.broadcast_to(True if mask is None else mask, rows.shape)
    used = present & jnp.isfinite(rows)
    shrink = 2.0 ** -size.bit_length()  # so that the sum cannot overflow
    counts = rows.dtype if size <= 2**24 else jnp.int32  # XLA's CPU back end sums floats faster
    count, offered, total, low, high = _reduce(
        ("sum", used.astype(counts)),
        ("sum", present.astype(counts)),
        ("sum", jnp.where(used, rows * shrink, 0)),
        ("min", jnp.where(used, rows, jnp.inf)),
        ("max", jnp.where(used, rows, -jnp.inf)),
    )
    rough_mean, inverse = total / (jnp.maximum(count, 1) * shrink), 1 / _scale(low, high)
    offsets = jnp.where(used, rows * inverse[..., None] - (rough_mean * inverse)[..., None], 0)
    second = _reduce(("sum", offsets), ("sum", offsets**2))
    return count.astype(jnp.int32), offered.astype(jnp.int32), low, high, rough_mean, *second


def _reduce(*reductions: tuple[str, jax.Array]) -> Sequence[jax.Array]:
    """Several reductions over the last axis of arrays of one shape.

    Separate ones are vectorised, but take three times as long to compile, which only large arrays repay.
    """
    shape = reductions[0][1].shape
    if shape[-1] == 1 or math.prod(shape) > _SEPARATE_ABOVE:
        return [getattr(jnp, kind)(array, axis=-1) for kind, array in reductions]
    combiners, starts = zip(*(_MONOIDS[kind] for kind, _ in reductions), strict=True)
    arrays = tuple(array for _, array in reductions)
    firsts = tuple(np.array(start, array.dtype) for start, array in zip(starts, arrays, strict=True))

    def combine(lefts: Any, rights: Any) -> tuple[jax.Array, ...]:
        return tuple(both(left, right) for both, left, right in zip(combiners, lefts, rights, strict=True))

    if shape[-1] > _BLOCK:  # a sum of sums rounds far less than one long sum
        padding = [(0, 0)] * (len(shape) - 1) + [(0, -shape[-1] % _BLOCK)]
        blocks = tuple(
            jnp.pad(array, padding, constant_values=first).reshape(*shape[:-1], -1, _BLOCK)
            for array, first in zip(arrays, firsts, strict=True)
        )
        arrays = lax.reduce(blocks, firsts, combine, (len(shape),))
    return lax.reduce(arrays, firsts, combine, (len(shape) - 1,))


def _scale(low: jax.Array, high: jax.Array) -> jax.Array:
    """A power of two, which divides without rounding, that keeps squares from overflowing or vanishing."""
    size = jnp.maximum(-low, high)
    big, small = (2.0**80, 2.0**-80) if size.dtype == jnp.float32 else (2.0**600, 2.0**-600)
    return jnp.where(size > big**0.5, big, jnp.where(size < small**0.5, small, 1)).astype(size.dtype)
