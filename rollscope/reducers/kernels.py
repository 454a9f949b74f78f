"""Reductions in the form that XLA's CPU back end turns into vector code, with no array in between.

It does that for one `lax.reduce` of several operands, if they are integers but for a last one that is a sum.
So floats are compared through integer keys, which also say whether a value counts.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, UInt

Keys: TypeAlias = UInt[Array, "series n"]
"""Floats as unsigned integers that sort as they do."""

Kind = Literal["sum", "min", "max"]
_COMBINERS = {"sum": lax.add, "min": lax.min, "max": lax.max}

MASKED, NONFINITE = 0, 1
"""The two least keys. Those of all finite values are greater."""

LARGE = 2**16
"""An array of more values is read where it lies. Smaller ones are copied together, to share kernels."""

_BLOCK, _FEW_BLOCKS, _ONE_PASS = 512, 64, 2048


def keys_of(values: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Turn floats into unsigned integers that sort as they do."""
    values = values.astype(float)
    bits = values.view(f"uint{8 * values.dtype.itemsize}")
    ordered = jnp.where(bits < _sign(bits), bits | _sign(bits), ~bits)
    keys = jnp.where(jnp.isfinite(values), ordered, NONFINITE)
    return keys if mask is None else jnp.where(mask, keys, MASKED)


def values_of(keys: jax.Array) -> jax.Array:
    """Turn keys back into floats, with NaN for a value that does not count."""
    return jnp.where(keys < _sign(keys), ~keys, keys ^ _sign(keys)).view(f"float{8 * keys.dtype.itemsize}")


def _sign(bits: jax.Array) -> np.ndarray:
    return np.array(1 << (8 * bits.dtype.itemsize - 1), bits.dtype)


def neutral(kind: Kind, dtype: np.dtype) -> np.ndarray:
    """Give the value that changes no result. Extremes are taken of integers only."""
    return np.array(
        0 if kind == "sum" else getattr(np.iinfo(dtype), "max" if kind == "min" else "min"), dtype
    )


def reduce_together(kinds: Sequence[Kind], arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Reduce the last axis of arrays of one shape, in one pass."""
    if arrays[0].shape[-1] == 1:
        return [array[..., 0] for array in arrays]
    if len(arrays) == 1 and kinds[0] != "sum":  # alone, an operand would be written to memory first
        opposite: Kind = "max" if kinds[0] == "min" else "min"
        return [_COMBINERS[kinds[0]](*reduce_together([kinds[0], opposite], [*arrays, *arrays]))]

    def combine(lefts: Sequence[jax.Array], rights: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return tuple(_COMBINERS[kind](*pair) for kind, *pair in zip(kinds, lefts, rights, strict=True))

    starts = tuple(neutral(kind, array.dtype) for kind, array in zip(kinds, arrays, strict=True))
    return lax.reduce(tuple(arrays), starts, combine, (arrays[0].ndim - 1,))


def in_blocks(rows: jax.Array) -> list[jax.Array]:
    """Split the last axis in two, padded with zeros. A sum of sums rounds far less than one long sum."""
    *lead, size = rows.shape
    block = min(size, _BLOCK)
    if (rest := size % block) and size > LARGE:  # padding would copy it
        return [*in_blocks(rows[..., :-rest]), rows[..., None, -rest:]]
    if rest:  # fused into a pass, the padding would keep it from being vectorised
        rows = lax.optimization_barrier(jnp.pad(rows, [(0, 0)] * len(lead) + [(0, block - rest)]))
    return [rows.reshape(*lead, -(-size // block), block)]


def reduce_each_block(
    kinds: Sequence[Kind], terms: Callable[[jax.Array], Sequence[jax.Array]], parts: Sequence[jax.Array]
) -> list[jax.Array]:
    """Reduce each block of all parts, and give `[..., block]` results."""
    partials = [reduce_together(kinds, terms(blocks)) for blocks in parts]
    return [jnp.concatenate(each, axis=-1) for each in zip(*partials, strict=True)]


def over_blocks(kinds: Sequence[Kind], partials: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Reduce the blocks' results. Many blocks need separate reductions, which add in a tree."""
    if partials[0].shape[-1] <= _FEW_BLOCKS:
        return reduce_together(kinds, partials)
    return [getattr(jnp, kind)(partial, axis=-1) for kind, partial in zip(kinds, partials, strict=True)]


@jax.jit
def mean_of(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Average a vector, in one kernel if it is short. Unlike `Moments`, this lets a NaN through."""
    counted = ~jnp.isnan(values) if mask is None else mask  # a constant would not be vectorised
    terms = [counted.astype(jnp.int32), values if mask is None else jnp.where(mask, values, 0)]
    if len(values) <= _ONE_PASS:
        count, total = reduce_together(["sum"] * 2, terms)
    else:
        partials = [reduce_together(["sum"] * 2, pair) for pair in zip(*map(in_blocks, terms), strict=True)]
        count, total = over_blocks(["sum"] * 2, list(map(jnp.concatenate, zip(*partials, strict=True))))
    return total / count


def reduce_each(kind: Kind, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Reduce each array to a number. Arrays of one size share a kernel."""
    found: dict[int, jax.Array] = {}
    for size in dict.fromkeys(array.size for array in arrays):
        alike = {at: array.ravel() for at, array in enumerate(arrays) if array.size == size}
        found.update(zip(alike, reduce_together([kind] * len(alike), list(alike.values())), strict=True))
    return [found[at] for at in range(len(arrays))]


def written_together(arrays: Sequence[jax.Array], axis: int) -> jax.Array:
    """Concatenate in place, so that what computes each array stays vector code."""
    if len(arrays) == 1 or sum(array.size for array in arrays) <= _ONE_PASS:
        return jnp.concatenate(arrays, axis)
    starts = np.cumsum([0, *(array.shape[axis] for array in arrays)]).tolist()
    shape = (*arrays[0].shape[:axis], starts[-1], *arrays[0].shape[axis + 1 :])
    whole = jnp.zeros_like(arrays[0], shape=shape)
    for start, array in zip(starts, arrays, strict=False):
        whole = lax.dynamic_update_slice_in_dim(whole, array, start, axis)
    return whole


def stacked(arrays: Sequence[ArrayLike]) -> jax.Array:
    """Stack with broadcasting, in one kernel with whatever cheap work makes the arrays."""
    axes = max(map(jnp.ndim, arrays))
    rows, stack = np.arange(len(arrays)).reshape(-1, *[1] * axes), jnp.asarray(arrays[0])[None]
    for row, array in enumerate(arrays[1:], start=1):
        stack = jnp.where(rows == row, array, stack)
    return stack
