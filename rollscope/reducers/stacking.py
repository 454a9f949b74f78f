"""One reduction for many arrays, so that the program grows with their shapes and not their number."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

_COPY_UP_TO = 32_768


def by_stack(reduce: Callable[[jax.Array], jax.Array], arrays: Sequence[jax.Array]) -> jax.Array:
    """A row for each array, from a `reduce` that maps over the leading axis. Large arrays go alone."""
    groups = defaultdict(list)
    for index, array in enumerate(arrays):
        groups[array.shape if array.size <= _COPY_UP_TO else index].append(index)
    rows = [reduce(jnp.stack([arrays[index] for index in group])) for group in groups.values()]
    return jnp.concatenate(rows)[np.argsort([index for group in groups.values() for index in group])]


def norms_of(arrays: Sequence[jax.Array]) -> jax.Array:
    """The Euclidean norm of each array."""
    flat = [array.astype(float).ravel() for array in arrays]
    return jnp.sqrt(by_stack(lambda stack: jnp.square(stack).sum(axis=1), flat))
