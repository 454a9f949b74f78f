"""One report as one small array."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.tree_util import PyTreeDef

from rollscope.core.traced.window import ROOM_UNDER_AUTO, Window
from rollscope.reducers.counter import Counter

_INDEX, _REPLICA, _DUE, _STEP_LOW, _STEP_HIGH = range(_HEADER := 5)


class Packet(struct.PyTreeNode):
    """A header and a finished window, bit-cast into `words` so that they reach the host in a single transfer.

    `scan`, `vmap` and `pmap` may add any leading axes. The header tells them apart: the index of the drain
    changes along time, that of the replica along a run's copies, and neither across runs.

    Attributes:
        window: Only while the packet is open, which is how `report_every="auto"` sends it. Open packets stay
            on the device and merge there, until the reporter finds that a report is due and seals one.
    """

    words: jax.Array
    window: Window | None
    structure: PyTreeDef | None = struct.field(pytree_node=False, default=None)
    leaves: tuple[tuple[int, int, np.dtype, tuple[int, ...]], ...] = struct.field(
        pytree_node=False, default=()
    )

    @classmethod
    def open(
        cls, window: Window, index: jax.Array, replica: jax.Array, due: jax.Array | bool, step: Counter
    ) -> Self:
        header = (index, replica, due, step.low, step.high)
        return cls(jnp.stack([jnp.asarray(word, jnp.uint32) for word in header]), window)

    @property
    def due(self) -> jax.Array:
        return self.words[..., _DUE] > 0

    def followed_by(self, later: "Packet") -> "Packet":
        """Two open packets as one."""
        return _compiled(_merged, self.words.ndim - 1)(self, later)

    def lengthened(self) -> "Packet":
        """An open packet with room to be followed by many more."""
        return _compiled(_lengthened, self.words.ndim - 1)(self)

    def sealed(self) -> "Packet":
        """Percentiles, histograms and singular values are computed here, and nowhere else."""
        return _compiled(_sealed, self.words.ndim - 1)(self) if self.window else self

    def by_time(self) -> Iterator[Self]:
        """On the host: the packet of each drain in turn. The leading axes that are left are those of runs."""
        header = np.asarray(self.words)
        index, replica = header[..., _INDEX], header[..., _REPLICA]
        if not index.size:
            return
        time_axes = axes_of_change(index)
        copy_axes = axes_of_change(replica.max(tuple(time_axes), keepdims=True))
        axes = [*copy_axes, *time_axes]

        def ordered(leaf: jax.Array | np.ndarray) -> np.ndarray:
            moved = np.moveaxis(np.asarray(leaf), axes, range(len(axes)))[(0,) * len(copy_axes)]
            return moved.reshape(math.prod(moved.shape[: len(time_axes)]), *moved.shape[len(time_axes) :])

        leaves, structure = jax.tree.flatten(jax.tree.map(ordered, self))
        drains = ordered(index)
        for moment in np.argsort(drains.reshape(len(drains), -1)[:, 0], kind="stable"):
            yield jax.tree.unflatten(structure, [leaf[moment] for leaf in leaves])

    def run_shape(self) -> tuple[int, ...]:
        """On the host: the size of each leading axis that has several runs."""
        return tuple(size for size in next(self.by_time()).words.shape[:-1] if size > 1)

    def unpack(self) -> Iterator[tuple[int, int, int, Window]]:
        """`(step, run, number of runs, window)` for each report that was due, by time and then by run."""
        for moment in self.sealed().by_time():
            rows = np.ascontiguousarray(moment.words).reshape(-1, moment.words.shape[-1])
            for run, row in enumerate(rows):
                if row[_DUE] and moment.structure:
                    leaves = [
                        row[start:stop].view(dtype).reshape(shape)
                        for start, stop, dtype, shape in moment.leaves
                    ]
                    yield _step(row), run, len(rows), jax.tree.unflatten(moment.structure, leaves)

    def latest_step(self) -> int:
        return max(map(_step, np.asarray(self.words).reshape(-1, self.words.shape[-1])))


def axes_of_change(values: np.ndarray) -> list[int]:
    return [axis for axis in range(values.ndim) if (values != values.take([0], axis)).any()]


@cache
def _compiled(function: Callable[..., Packet], leading_axes: int) -> Callable[..., Packet]:
    for _ in range(leading_axes):
        function = jax.vmap(function)
    return jax.jit(function)


def _merged(earlier: Packet, later: Packet) -> Packet:
    return later.replace(window=earlier.window and later.window and earlier.window.merge(later.window))


def _lengthened(packet: Packet) -> Packet:
    return packet.replace(window=packet.window and packet.window.resized(ROOM_UNDER_AUTO))


def _sealed(packet: Packet) -> Packet:
    leaves, structure = jax.tree.flatten(packet.window and packet.window.finish())
    arrays = [_widened(jnp.asarray(leaf)) for leaf in leaves]
    parts = [lax.bitcast_convert_type(array, jnp.uint32).ravel() for array in arrays]
    ends = np.cumsum([_HEADER, *(part.size for part in parts)]).tolist()
    spans = tuple(
        (*span, array.dtype, array.shape) for span, array in zip(pairwise(ends), arrays, strict=True)
    )
    return Packet(jnp.concatenate([packet.words, *parts]), None, structure, spans)


def _widened(array: jax.Array) -> jax.Array:
    if array.dtype.itemsize >= 4:
        return array
    return array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32)


def _step(words: np.ndarray) -> int:
    return int(words[_STEP_HIGH]) << 32 | int(words[_STEP_LOW])
