"""Equal-width bins, by one rule on the device and on the host. This module does not import JAX."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    import jax

BINS = 32

Array = TypeVar("Array", np.ndarray, "jax.Array")


def bin_indices(values: Array, low: Array | float, high: Array | float, bins: int = BINS) -> Array:
    """Find the bin of each value. The last bin includes `high`."""
    half_range = high / 2 - low / 2  # halves cannot overflow
    shares = (values / 2 - low / 2) / (half_range + (half_range == 0))
    return (shares * bins).astype(np.int32).clip(0, bins - 1)


def bin_counts(values: np.ndarray, low: float, high: float, bins: int = BINS) -> list[int]:
    return np.bincount(bin_indices(values, low, high, bins), minlength=bins).tolist()
