"""Named arrays as one vector of 32-bit words, which takes one kernel to write and one transfer to read."""

import math
from collections.abc import Iterable, Mapping
from itertools import accumulate, groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rollscope.reducers.kernels import stacked


class Field(NamedTuple):
    """Where one array lies among the words."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    start: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape) * self.dtype.itemsize // 4)


def packed(
    header: Mapping[str, ArrayLike], arrays: Mapping[str, ArrayLike]
) -> tuple[tuple[Field, ...], jax.Array]:
    """Write the header's arrays in their order, and then the others by size."""
    by_size = sorted(arrays, key=lambda name: jnp.size(arrays[name]) or math.inf)
    parts = {name: _widened(jnp.asarray({**header, **arrays}[name])) for name in (*header, *by_size)}
    pieces = [jax.lax.bitcast_convert_type(part, jnp.uint32) for part in parts.values()]
    starts = accumulate((piece.size for piece in pieces), initial=0)
    # XLA gives each operand of a long concatenation its own kernel, so those of one size are stacked.
    stacks = [
        stacked([piece.reshape(-1 if size != 1 else ()) for piece in alike]).ravel()
        for size, alike in groupby(pieces, jnp.size)
    ]
    fields = tuple(Field(name, part.shape, part.dtype, next(starts)) for name, part in parts.items())
    return fields, jnp.concatenate(stacks)


def unpacked(fields: Iterable[Field], words: np.ndarray) -> dict[str, np.ndarray]:
    """On the host, read the arrays back from the last axis of the words."""
    words, rows = np.ascontiguousarray(words), words.shape[:-1]
    return {each.name: words[..., each.span].view(each.dtype).reshape(rows + each.shape) for each in fields}


def _widened(array: jax.Array) -> jax.Array:
    if array.dtype.itemsize >= 4:
        return array
    return array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)
