"""Euclidean norms of many arrays in a few kernels, right at every magnitude."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.reducers.kernels import LARGE, in_blocks, reduce_together

_BLOCK = 256


@jax.jit
def norms_of(arrays: Sequence[jax.Array]) -> jax.Array:
    """The norm of each array. It is finite if the array is."""
    flat = [(abs(array) if jnp.iscomplexobj(array) else array).astype(float).ravel() for array in arrays]
    small = [index for index, values in enumerate(flat) if values.size <= LARGE]
    large = [index for index, values in enumerate(flat) if values.size > LARGE]
    norms = [_norms_of_small([flat[index] for index in small])] if small else []
    norms += [norm(jnp.concatenate(list(map(norm, in_blocks(flat[index])))))[None] for index in large]
    return jnp.concatenate(norms)[np.argsort(small + large)] if large else norms[0]


def _norms_of_small(flat: Sequence[jax.Array]) -> jax.Array:
    """Each array fills whole blocks of one matrix, and its norm is the norm of its blocks' norms."""
    counts = np.array([-(-values.size // _BLOCK) for values in flat])
    zeros = np.zeros(_BLOCK, flat[0].dtype)
    zeros[0] = -0.0  # XLA would make a kernel of each padding that is all one number
    pieces = [piece for values in flat for piece in (values, zeros[: -values.size % _BLOCK])]
    blocks = jnp.concatenate([*pieces, zeros]).reshape(-1, _BLOCK)
    offsets = np.arange(max(counts.max(), 1))
    own = np.where(offsets < counts[:, None], (counts.cumsum() - counts)[:, None] + offsets, len(blocks) - 1)
    return norm(norm(blocks)[own])


def norm(values: jax.Array) -> jax.Array:
    """Over the last axis. Values are first brought near 1, so that no square overflows or vanishes."""
    limits = jnp.finfo(values.dtype)

    def scales(peak: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A power of two near the peak, and its inverse."""
        exponent, one = jnp.clip(peak >> limits.nmant, 1, 2 * limits.maxexp - 3), limits.maxexp - 1
        return (exponent << limits.nmant).view(values.dtype), (2 * one - exponent << limits.nmant).view(
            values.dtype
        )

    _, inverse = scales(_size_bits(largest_size(values)))
    peak, squares = reduce_together(["max", "sum"], [_size_bits(values), (values * inverse[..., None]) ** 2])
    found = jnp.sqrt(squares) * scales(peak)[0]
    return jnp.where(jnp.isfinite(squares), jnp.minimum(found, limits.max), found)


def largest_size(values: jax.Array) -> jax.Array:
    """The greatest absolute value along the last axis, or NaN if there is one."""
    bits = _size_bits(values)  # as two operands, since a reduction of one takes several kernels
    return jnp.maximum(*reduce_together(["max", "min"], [bits, bits])).view(values.dtype)


def _size_bits(values: jax.Array) -> jax.Array:
    """Integers that sort as the absolute values do, with NaN on top."""
    return abs(values).view(f"int{8 * values.dtype.itemsize}")
