"""Count, mean, spread and extremes that merge exactly."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from rollscope.reducers.counter import Counter
from rollscope.reducers.kernels import (
    MASKED,
    NONFINITE,
    Kind,
    in_blocks,
    keys_of,
    neutral,
    over_blocks,
    reduce_each_block,
    values_of,
)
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
    def of(cls, rows: jax.Array, mask: jax.Array | None = None) -> "Moments":
        """Reduce the last axis."""
        return moments_of([[keys_of(rows, mask)]])

    def merge(self, later: Self) -> Self:
        """Combine the moments of two sets of values (Chan, Golub and LeVeque's update)."""
        ours, theirs = self.count.approximate(), later.count.approximate()
        weight = 1 / jnp.maximum(ours + theirs, 1)
        our_share, their_share = ours * weight, theirs * weight
        half_gap = later.mean / 2 - self.mean / 2
        scale = _scale(jnp.maximum(jnp.maximum(self.std, later.std), abs(half_gap)))
        within = our_share * (self.std / scale) ** 2 + their_share * (later.std / scale) ** 2
        between = 4 * our_share * their_share * (half_gap / scale) ** 2

        def either(both: jax.Array, only_ours: jax.Array, only_theirs: jax.Array) -> jax.Array:
            return jnp.where(ours == 0, only_theirs, jnp.where(theirs == 0, only_ours, both))

        # Stepping from the larger set's mean rounds least.
        mean = jnp.where(
            ours >= theirs, self.mean + 2 * their_share * half_gap, later.mean - 2 * our_share * half_gap
        )
        return self.replace(
            count=self.count + later.count,
            nonfinite=self.nonfinite + later.nonfinite,
            mean=either(mean, self.mean, later.mean),
            std=either(jnp.sqrt(within + between) * scale, self.std, later.std),
            min=either(jnp.minimum(self.min, later.min), self.min, later.min),
            max=either(jnp.maximum(self.max, later.max), self.max, later.max),
        )

    def as_table(self) -> jax.Array:
        """Stack all fields as the rows of one array of words, which one kernel can then write."""
        word, leaves = f"uint{8 * self.mean.dtype.itemsize}", jax.tree.leaves(self)
        return jnp.stack(
            [leaf.astype(word) for leaf in leaves[:4]] + [leaf.view(word) for leaf in leaves[4:]]
        )

    @classmethod
    def from_table(cls, table: jax.Array) -> Self:
        counts, floats = table[:4].astype("uint32"), table[4:].view(f"float{8 * table.dtype.itemsize}")
        return cls(Counter(*counts[:2]), Counter(*counts[2:]), *floats)


@jax.jit
def moments_of(stacks: Sequence[Sequence[jax.Array]]) -> Moments:
    """Compute the moments of each row of each stack. A stack's keys may come in parts of the last axis."""
    sums = [_sums(parts) for parts in stacks]
    joined = sums[0] if len(sums) == 1 else map(jnp.concatenate, zip(*sums, strict=True))
    count, offered, low, high, rough_mean, offsets, squares = joined
    scale, size = _scale(jnp.maximum(-low, high)), jnp.maximum(count, 1)
    low, high = jnp.where(count > 0, low, 0), jnp.where(count > 0, high, 0)
    # The second pass also measured the rounding error of the first, which is taken out here.
    error = offsets / size
    mean = jnp.where(count > 0, jnp.clip(rough_mean + error * scale, low, high), 0)
    std = jnp.where(low < high, jnp.sqrt(jnp.maximum(squares / size - error**2, 0)) * scale, 0)
    return Moments(Counter.of(count), Counter.of(offered - count), mean, std, low, high)


def _sums(parts: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Pass over the last axis for counts, extremes and a rough mean, and again for the offsets from it."""
    size = sum(part.shape[-1] for part in parts)
    if size == 1:  # a minibatch gives one value a row, many times an update, so this shortcut pays
        keys = parts[0][..., 0]
        value, zeros = values_of(keys), jnp.zeros(keys.shape, float)
        return _ones(keys > NONFINITE), _ones(keys > MASKED), value, value, value, zeros, zeros

    shrink = 2.0 ** -size.bit_length()  # so that the sum cannot overflow
    blocks = [each for part in parts for each in in_blocks(part)]
    kinds: tuple[Kind, ...] = ("sum", "min", "max", "sum")

    def first_pass(keys: jax.Array) -> list[jax.Array]:
        used = keys > NONFINITE
        least = jnp.where(used, keys, neutral("min", keys.dtype))
        return [_ones(used), least, keys, jnp.where(used, values_of(keys) * shrink, 0)]

    count, low, high, total = over_blocks(kinds, reduce_each_block(kinds, first_pass, blocks))
    low, high = values_of(low), values_of(high)
    rough_mean = total / (jnp.maximum(count, 1) * shrink)
    inverse = 1 / _scale(jnp.maximum(-low, high))[..., None, None]

    def offsets(keys: jax.Array) -> jax.Array:
        return jnp.where(
            keys > NONFINITE, values_of(keys) * inverse - rough_mean[..., None, None] * inverse, 0
        )

    # A kernel takes one sum of floats, and only beside an integer that is used, so this counts again.
    linear = reduce_each_block(["sum"] * 2, lambda keys: [_ones(keys > MASKED), offsets(keys)], blocks)
    square = reduce_each_block(
        ["sum"] * 2, lambda keys: [_ones(keys > NONFINITE), offsets(keys) ** 2], blocks
    )
    count, offered, *sums = over_blocks(["sum"] * 4, [square[0], *linear, square[1]])
    return count, offered, low, high, rough_mean, *sums


def _ones(flags: jax.Array) -> jax.Array:
    return flags.astype(jnp.int32)


def _scale(size: jax.Array) -> jax.Array:
    """Choose a power of two, which divides without rounding, so that no square overflows or vanishes."""
    big, small = (2.0**80, 2.0**-80) if size.dtype == jnp.float32 else (2.0**600, 2.0**-600)
    return jnp.where(size > big**0.5, big, jnp.where(size < small**0.5, small, 1)).astype(size.dtype)


def moments_by_group(values: jax.Array, groups: jax.Array, mask: jax.Array, num_groups: int) -> Moments:
    """Compute the moments of each group id below `num_groups`. The unmasked values must be finite."""
    ids = jnp.where(mask & (groups >= 0), groups, num_groups).ravel()  # the segment ops drop this id
    values = values.astype(float).ravel()
    count = jax.ops.segment_sum(jnp.ones_like(ids), ids, num_groups)
    size = jnp.maximum(count, 1)
    low = jnp.where(count > 0, jax.ops.segment_min(values, ids, num_groups), 0)
    high = jnp.where(count > 0, jax.ops.segment_max(values, ids, num_groups), 0)
    mean = low + jax.ops.segment_sum(values - low[ids], ids, num_groups) / size
    variance = jax.ops.segment_sum(jnp.square(values - mean[ids]), ids, num_groups) / size
    return Moments(Counter.of(count), Counter.of(jnp.zeros_like(count)), mean, jnp.sqrt(variance), low, high)
