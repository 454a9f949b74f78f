"""Euclidean norms of many arrays in a few kernels, right at every magnitude."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.reducers.kernels import LARGE, in_blocks, reduce_together

_BLOCK = 256


@jax.jit
def norms_of(arrays: Sequence[jax.Array]) -> jax.Array:
    """Take the norm of each array. It is finite if the array is."""
    flat, small, large = _by_size(arrays)
    norms = [_norms_of_small([flat[index] for index in small])] if small else []
    norms += [norm(jnp.concatenate(list(map(norm, in_blocks(flat[index])))))[None] for index in large]
    return jnp.concatenate(norms)[np.argsort(small + large)] if large else norms[0]


def values_at(arrays: Sequence[jax.Array], places: Sequence[tuple[int, int]]) -> jax.Array:
    """Read the value at each `(array, flat index)`, from the copy that `norms_of` makes of small arrays."""
    flat, small, _ = _by_size(arrays)
    blocks, counts = _in_one_matrix([flat[index] for index in small])
    starts = dict(zip(small, (counts.cumsum() - counts) * _BLOCK, strict=True))
    values = blocks.ravel()[np.array([starts[array] + at if array in starts else 0 for array, at in places])]
    for array in {array for array, _ in places} - starts.keys():
        is_own = np.array([each == array for each, _ in places])
        values = jnp.where(is_own, flat[array][is_own * np.array([at for _, at in places])], values)
    return values


def _by_size(arrays: Sequence[jax.Array]) -> tuple[list[jax.Array], list[int], list[int]]:
    flat = [(abs(array) if jnp.iscomplexobj(array) else array).astype(float).ravel() for array in arrays]
    small = [index for index, values in enumerate(flat) if values.size <= LARGE]
    return flat, small, [index for index, values in enumerate(flat) if values.size > LARGE]


def _in_one_matrix(flat: Sequence[jax.Array]) -> tuple[jax.Array, np.ndarray]:
    """Give each array whole rows of one matrix, whose last row is zeros, and say how many each has."""
    zeros = np.zeros(_BLOCK, jnp.result_type(float))
    zeros[0] = -0.0  # XLA would make a kernel of each padding that is all one number
    pieces = [piece for values in flat for piece in (values, zeros[: -values.size % _BLOCK])]
    counts = np.array([-(-values.size // _BLOCK) for values in flat], int)
    return jnp.concatenate([*pieces, zeros]).reshape(-1, _BLOCK), counts


def _norms_of_small(flat: Sequence[jax.Array]) -> jax.Array:
    blocks, counts = _in_one_matrix(flat)
    offsets = np.arange(max(counts.max(), 1))
    own = np.where(offsets < counts[:, None], (counts.cumsum() - counts)[:, None] + offsets, len(blocks) - 1)
    return norm(norm(blocks)[own])


def norm(values: jax.Array) -> jax.Array:
    """Take the norm of the last axis. Values are brought near 1, so that no square overflows or vanishes."""
    limits = jnp.finfo(values.dtype)

    def scales(peak: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Give a power of two near the peak, and its inverse."""
        exponent, one = jnp.clip(peak >> limits.nmant, 1, 2 * limits.maxexp - 3), limits.maxexp - 1
        power, inverse = exponent << limits.nmant, (2 * one - exponent) << limits.nmant
        return power.view(values.dtype), inverse.view(values.dtype)

    _, inverse = scales(_size_bits(largest_size(values)))
    peak, squares = reduce_together(["max", "sum"], [_size_bits(values), (values * inverse[..., None]) ** 2])
    found = jnp.sqrt(squares) * scales(peak)[0]
    return jnp.where(jnp.isfinite(squares), jnp.minimum(found, limits.max), found)


def largest_size(values: jax.Array) -> jax.Array:
    """Find the greatest absolute value along the last axis, or NaN if there is one."""
    return reduce_together(["max"], [_size_bits(values)])[0].view(values.dtype)


def _size_bits(values: jax.Array) -> jax.Array:
    """Turn values into integers that sort as their absolute values do, with NaN on top."""
    return abs(values).view(f"int{8 * values.dtype.itemsize}")
