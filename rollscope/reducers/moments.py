"""Count, mean, spread and extremes that merge exactly."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from rollscope.reducers.counter import Counter
from rollscope.reducers.reducer import Reducer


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
        rows = rows.astype(float)
        finite = jnp.isfinite(rows)
        used = finite if mask is None else finite & mask
        count = count_true(used)
        present = rows.shape[-1] if mask is None else count_true(mask)
        low = jnp.where(used, rows, jnp.inf).min(axis=-1, initial=jnp.inf)
        high = jnp.where(used, rows, -jnp.inf).max(axis=-1, initial=-jnp.inf)
        low, high = jnp.where(count > 0, low, 0), jnp.where(count > 0, high, 0)

        scale = _power_of_two_near(jnp.maximum(-low, high))
        scaled = rows * (1 / scale)[..., None]
        size = jnp.maximum(count, 1).astype(float)
        rough_mean = jnp.where(used, scaled, 0).sum(axis=-1) / size
        # The second pass also measures the rounding error of the first, and takes it out.
        offsets = jnp.where(used, scaled - rough_mean[..., None], 0)
        error = offsets.sum(axis=-1) / size
        variance = jnp.maximum(jnp.square(offsets).sum(axis=-1) / size - error**2, 0)
        mean = jnp.clip((rough_mean + error) * scale, low, high)
        std = jnp.where(low < high, jnp.sqrt(variance) * scale, 0)
        return cls(Counter.of(count), Counter.of(present - count), mean, std, low, high)

    @classmethod
    def of_many(cls, stacks: Sequence[tuple[jax.Array, jax.Array | None]]) -> Self:
        """One row of moments for each row of each `(rows, mask)`."""
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *(cls.of(*stack) for stack in stacks))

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


def count_true(flags: jax.Array) -> jax.Array:
    """Count along the last axis. XLA's CPU back end sums floats several times faster than integers."""
    exact_type = jnp.float32 if flags.shape[-1] <= 2**24 else jnp.int32
    return flags.sum(axis=-1, dtype=exact_type).astype(jnp.int32)


def _power_of_two_near(size: jax.Array) -> jax.Array:
    """A scale that divides without rounding and keeps squares from overflowing or vanishing."""
    big, small = (2.0**80, 2.0**-80) if size.dtype == jnp.float32 else (2.0**600, 2.0**-600)
    return jnp.where(size > big**0.5, big, jnp.where(size < small**0.25, small, 1)).astype(size.dtype)
