"""The Euclidean norm of many arrays at once."""

from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

_STACK_BELOW = 16_384


def norms_of(arrays: Sequence[jax.Array]) -> jax.Array:
    """One norm for each array. Small ones of equal size share a kernel; large ones are not copied."""
    groups = defaultdict(list)
    for index, array in enumerate(arrays):
        groups[array.size if array.size < _STACK_BELOW else -index - 1].append(index)
    squares = [
        jnp.square(jnp.stack([arrays[index].astype(float).ravel() for index in group])).sum(axis=1)
        for group in groups.values()
    ]
    order = np.argsort([index for group in groups.values() for index in group])
    return jnp.sqrt(jnp.concatenate(squares))[order]
