"""One report as one small array."""

from collections.abc import Callable, Iterator
from functools import cache
from operator import itemgetter
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import PyTreeDef

from rollscope.core.traced.state import MonitorState
from rollscope.core.traced.window import Window, capacity_for
from rollscope.reducers.kernels import stacked
from rollscope.reducers.words import Field, packed, unpacked

T = TypeVar("T")

_INDEX, _REPLICA, _DUE, _STEP_LOW, _STEP_HIGH = range(5)


class Packet(struct.PyTreeNode):
    """A header and a finished window, bit-cast into `words` so that they reach the host in a single transfer.

    `scan`, `vmap` and `pmap` may add any leading axes. The header tells them apart: the index of the drain
    changes along time, that of the replica along a run's copies, and neither across runs.

    Attributes:
        window: Only while the packet is open, which is how `report_every="auto"` sends it. Open packets stay
            on the device and merge there, until the reporter finds that a report is due and seals one.
        samples: The latest raw samples. The packets of one scan share them, so their time axis has size 1.
    """

    words: jax.Array
    window: Window | None
    samples: Window | None
    structure: PyTreeDef | None = struct.field(pytree_node=False, default=None)
    fields: tuple[Field, ...] = struct.field(pytree_node=False, default=())

    @classmethod
    def open(cls, state: MonitorState, index: jax.Array, due: jax.Array | bool) -> Self:
        header = (index, state.replica, due, state.step.low, state.step.high)
        words = stacked([jnp.asarray(word).astype(jnp.uint32) for word in header])
        return cls(words, state.window, state.samples)

    @property
    def due(self) -> jax.Array:
        return self.words[..., _DUE] > 0

    def followed_by(self, later: "Packet") -> "Packet":
        """Merge a later open packet into this one, whose memory it takes over."""
        return later.replace(window=_compiled(_merged, self.words.ndim - 1, 0)(self.window, later.window))

    def lengthened(self) -> "Packet":
        """Give an open packet the capacity to be followed by many more."""
        return self.replace(window=_compiled(_lengthened, self.words.ndim - 1)(self.window))

    def sealed(self) -> "Packet":
        """Compute all that only a report needs, such as percentiles and singular values."""
        if not self.window:
            return self
        sealed = _compiled(_sealed, self.words.ndim - 1)(self.replace(samples=None))
        return sealed.replace(samples=self.samples)

    def by_time(self) -> Iterator[Self]:
        """On the host, yield the packet of each drain in turn. The axes that are left are those of runs."""
        header = np.asarray(self.words)
        index, replica = header[..., _INDEX], header[..., _REPLICA]
        if not index.size:
            return
        time_axes = axes_of_change(index)
        copy_axes = axes_of_change(replica.max(tuple(time_axes), keepdims=True))
        leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, self))

        def at(moment: tuple[int, ...], leaf: np.ndarray) -> np.ndarray:
            picks = dict.fromkeys(copy_axes, 0) | dict(zip(time_axes, moment, strict=True))
            axes = enumerate(leaf.shape[: index.ndim])
            return leaf[(*(picks[axis] % size if axis in picks else slice(None) for axis, size in axes), ...)]

        moments = np.ndindex(*(index.shape[axis] for axis in time_axes))
        for moment in sorted(moments, key=lambda moment: at(moment, index).flat[0]):
            yield jax.tree.unflatten(structure, [at(moment, leaf) for leaf in leaves])

    def run_shape(self) -> tuple[int, ...]:
        """On the host, give the size of each leading axis that has several runs."""
        return tuple(size for size in next(self.by_time()).words.shape[:-1] if size > 1)

    def unpack(self) -> Iterator[tuple[int, int, int, Window]]:
        """Yield `(step, run, number of runs, window)` for each due report, by time and then by run."""
        for moment in self.sealed().by_time():
            runs = list(np.ndindex(moment.words.shape[:-1]))
            for run, place in enumerate(runs):
                row = np.asarray(moment.words[place])
                if row[_DUE] and moment.structure:
                    window = jax.tree.unflatten(moment.structure, unpacked(moment.fields, row).values())
                    samples = jax.tree.map(itemgetter(place), moment.samples).reducers
                    yield _step(row), run, len(runs), window.replace(reducers=window.reducers | samples)

    def latest_step(self) -> int:
        return max(map(_step, np.asarray(self.words).reshape(-1, self.words.shape[-1])))


def axes_of_change(values: np.ndarray) -> list[int]:
    return [axis for axis in range(values.ndim) if (values != values.take([0], axis)).any()]


@cache
def _compiled(function: Callable[..., T], leading_axes: int, *donated: int) -> Callable[..., T]:
    for _ in range(leading_axes):
        function = jax.vmap(function)
    return jax.jit(function, donate_argnums=donated)


def _merged(earlier: Window, later: Window) -> Window:
    return earlier.merge(later)


def _lengthened(window: Window) -> Window:
    return window.resized(capacity_for("auto"))


def _sealed(packet: Packet) -> Packet:
    leaves, structure = jax.tree.flatten(packet.window and packet.window.finish())
    arrays = {str(index): leaf for index, leaf in enumerate(leaves)}
    (_, *fields), words = packed({"header": packet.words}, arrays)
    return Packet(words, None, None, structure, tuple(sorted(fields, key=lambda field: int(field.name))))


def _step(words: np.ndarray) -> int:
    return int(words[_STEP_HIGH]) << 32 | int(words[_STEP_LOW])
