"""Equal-width histograms between each series' own extremes."""

import jax
import jax.numpy as jnp

from rollscope.reducers.sample import Sample


def histograms_of(sample: Sample, low: jax.Array, high: jax.Array, bins: int) -> jax.Array:
    """`[series, bins]` counts of the sample's finite values."""
    low, high = low[:, None], high[:, None]
    half_range = high / 2 - low / 2  # halves cannot overflow

    def bin_of(values: jax.Array) -> jax.Array:
        share = (values / 2 - low / 2) / jnp.where(half_range > 0, half_range, 1)
        return jnp.clip((share * bins).astype(jnp.int32), 0, bins - 1)

    return sample.tally(bin_of, bins)
