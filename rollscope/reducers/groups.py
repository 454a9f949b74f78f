"""Moments by group, such as returns by task."""

import jax
import jax.numpy as jnp

from rollscope.reducers.counter import Counter
from rollscope.reducers.moments import Moments


def moments_by_group(values: jax.Array, groups: jax.Array, mask: jax.Array, num_groups: int) -> Moments:
    """One row of moments for each group id below `num_groups`. The unmasked values must be finite."""
    ids = jnp.where(mask & (groups >= 0), groups, num_groups).ravel()  # the segment ops drop this id
    values = values.astype(float).ravel()
    count = jax.ops.segment_sum(jnp.ones_like(ids), ids, num_groups)
    size = jnp.maximum(count, 1)
    low = jnp.where(count > 0, jax.ops.segment_min(values, ids, num_groups), 0)
    high = jnp.where(count > 0, jax.ops.segment_max(values, ids, num_groups), 0)
    mean = low + jax.ops.segment_sum(values - low[ids], ids, num_groups) / size
    variance = jax.ops.segment_sum(jnp.square(values - mean[ids]), ids, num_groups) / size
    return Moments(Counter.of(count), Counter.of(jnp.zeros_like(count)), mean, jnp.sqrt(variance), low, high)
