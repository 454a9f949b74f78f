"""Equal-width histograms between each series' own extremes."""

import jax
import jax.numpy as jnp

from rollscope.reducers.kernels import values_of
from rollscope.reducers.sample import Sample


def histograms_of(sample: Sample, low: jax.Array, high: jax.Array, bins: int) -> jax.Array:
    """`[series, bins]` counts of the sample's finite values."""
    low, high = low[:, None], high[:, None]
    half_range = high / 2 - low / 2  # halves cannot overflow
    starts = jnp.arange(len(sample.keys), dtype=jnp.int32)[:, None] * bins

    def absorb(counts: jax.Array, keys: jax.Array) -> jax.Array:
        share = (values_of(keys) / 2 - low / 2) / jnp.where(half_range > 0, half_range, 1)
        slots = starts + jnp.clip((share * bins).astype(jnp.int32), 0, bins - 1)
        slots = jnp.where(keys == sample.absent, -1, slots)
        return counts.at[slots.ravel()].add(1, mode="drop", wrap_negative_indices=False)

    return sample.fold(absorb, jnp.zeros_like(sample.keys, jnp.int32, shape=starts.size * bins)).reshape(
        -1, bins
    )
