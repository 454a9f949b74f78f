"""Reductions in the form that XLA's CPU back end turns into vector code, with no array in between.

It does that for one `lax.reduce` of several operands, if they are integers but for a last one that is a sum.
So floats are compared through integer keys.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Kind = Literal["sum", "min", "max"]
COMBINERS: dict[Kind, Any] = {"sum": lax.add, "min": lax.min, "max": lax.max}


def keys_of(values: jax.Array) -> jax.Array:
    """Integers that sort as the floats do."""
    return _negatives_reversed(lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}"))


def values_of(keys: jax.Array) -> jax.Array:
    """The inverse of `keys_of`. The least and the greatest integer give NaN."""
    return lax.bitcast_convert_type(_negatives_reversed(keys), f"float{8 * keys.dtype.itemsize}")


def _negatives_reversed(bits: jax.Array) -> jax.Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def neutral(kind: Kind, dtype: np.dtype) -> np.ndarray:
    """The value that changes no result. Extremes are taken of keys only."""
    return np.array(
        0 if kind == "sum" else getattr(np.iinfo(dtype), "max" if kind == "min" else "min"), dtype
    )


def reduce_together(kinds: Sequence[Kind], arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """One pass over the last axis of arrays of one shape."""
    if arrays[0].shape[-1] == 1:
        return [array[..., 0] for array in arrays]

    def combine(lefts: Any, rights: Any) -> tuple[jax.Array, ...]:
        return tuple(COMBINERS[kind](*pair) for kind, *pair in zip(kinds, lefts, rights, strict=True))

    starts = tuple(neutral(kind, array.dtype) for kind, array in zip(kinds, arrays, strict=True))
    return lax.reduce(tuple(arrays), starts, combine, (arrays[0].ndim - 1,))
