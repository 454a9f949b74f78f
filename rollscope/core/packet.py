"""One report as one small array."""

import math
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax


class Packet(struct.PyTreeNode):
    """A pytree bit-cast into `words`, so that it reaches the host in a single transfer.

    `scan` and `vmap` may add any leading axes. The header tells them apart: the index of the drain changes
    along time and stays the same across seeds.
    """

    words: jax.Array
    structure: Any = struct.field(pytree_node=False)
    leaves: tuple[tuple[int, int, np.dtype, tuple[int, ...]], ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, contents: Any, index: jax.Array, due: jax.Array | bool = True) -> Self:
        leaves, structure = jax.tree.flatten(contents)
        arrays = [jnp.asarray(leaf) for leaf in leaves]
        parts = [jnp.stack([index.astype(jnp.uint32), jnp.asarray(due, jnp.uint32)])]
        spans, start = {}, parts[0].size
        for dtype in dict.fromkeys(array.dtype for array in arrays):  # one cast for each type, not each leaf
            alike = {at: array for at, array in enumerate(arrays) if array.dtype == dtype}
            joined = _widened(jnp.concatenate([array.ravel() for array in alike.values()]))
            parts.append(lax.bitcast_convert_type(joined, jnp.uint32).ravel())
            for at, array in alike.items():
                stop = start + array.size * joined.dtype.itemsize // 4
                spans[at], start = (start, stop, joined.dtype, array.shape), stop
        return cls(jnp.concatenate(parts), structure, tuple(spans[at] for at in range(len(arrays))))

    def only_if(self, condition: jax.Array | bool) -> Self:
        """Otherwise, a packet that decodes to no record."""
        return self.replace(
            words=jnp.where(condition | (jnp.arange(self.words.shape[-1]) != 1), self.words, 0)
        )

    def unpack(self) -> Iterator[tuple[int, int, Any]]:
        """`(run, number of runs, contents)` for each report that was due, by time and then by run."""
        words = np.ascontiguousarray(self.words)
        if not words.size:
            return
        index = words[..., 0]
        seed_axes = [axis for axis in range(index.ndim) if (index == index.take([0], axis)).all()]
        num_runs = math.prod(index.shape[axis] for axis in seed_axes)
        by_time = np.moveaxis(words, seed_axes, range(-len(seed_axes) - 1, -1))
        for moment in sorted(by_time.reshape(-1, num_runs, words.shape[-1]), key=lambda rows: rows[0, 0]):
            for run, row in enumerate(moment):
                if row[1]:
                    yield run, num_runs, self._contents(row)

    def _contents(self, row: np.ndarray) -> Any:
        leaves = [row[start:stop].view(dtype).reshape(shape) for start, stop, dtype, shape in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


def _widened(array: jax.Array) -> jax.Array:
    if array.dtype.itemsize >= 4:
        return array
    return array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)
