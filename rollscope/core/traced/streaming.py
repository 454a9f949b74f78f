"""Sends the values of all runs from inside a compiled loop to the host, in one call."""

from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import get_abstract_mesh

from rollscope.core.errors import InputError
from rollscope.core.signals.devices import Axes, bound_axes, mean_over, replica_index
from rollscope.core.traced.packet import axes_of_change
from rollscope.reducers.tree import Tree, named_arrays

T = TypeVar("T")


def to_host(tree: T, receive: Callable[[T], None], replica_axes: Axes) -> None:
    """Send a tree to the host, with a leading axis for each map around this call but replicas' devices."""

    @custom_vmap
    def send(tree: T) -> tuple[()]:
        devices = tuple(get_abstract_mesh().manual_axes)
        for name in reversed(devices):
            tree = tree if name in replica_axes else lax.all_gather(tree, name)
        is_first = lax.axis_index(devices) == 0 if devices else True  # every device now has a copy
        jax.debug.callback(lambda tree, is_first: receive(tree) if is_first else None, tree, is_first)
        return ()

    # Without this rule each run would arrive alone, with no way to tell which it is.
    @send.def_vmap
    def send_together(size: int, batched: list[T], tree: T) -> tuple[tuple[()], tuple[()]]:
        def for_each(leaf: jax.Array, is_batched: bool) -> jax.Array:
            return leaf if is_batched else jnp.broadcast_to(leaf, (size, *leaf.shape))

        return send(jax.tree.map(for_each, tree, batched[0])), ()

    send(tree)


class Numbers(struct.PyTreeNode):
    """Finished values of one run, as the means over its replicas."""

    values: dict[str, jax.Array]
    step: jax.Array | None
    replica: jax.Array

    @classmethod
    def of(cls, values: Mapping[str, Tree], step: int | jax.Array | None, replica_axes: Axes) -> Self:
        arrays, axes = named_arrays(values), bound_axes(replica_axes)
        if shapes := {name: array.shape for name, array in arrays.items() if array.ndim}:
            raise InputError(f"`stream` takes single numbers, but got the shapes {shapes}. Try `describe`.")
        means = {name: mean_over(array, axes) if axes else array for name, array in arrays.items()}
        return cls(means, None if step is None else jnp.asarray(step), replica_index(axes))

    def by_run(self) -> tuple[list[dict[str, float]], int | None, tuple[int, ...]]:
        """On the host, give each run's values, the step, and the shape of the runs."""
        copies = axes_of_change(np.asarray(self.replica))
        first = tuple(0 if axis in copies else slice(None) for axis in range(self.replica.ndim))
        shape = np.asarray(self.replica)[first].shape
        values = {name: np.asarray(array)[first] for name, array in self.values.items()}
        runs = [{name: array[run].item() for name, array in values.items()} for run in np.ndindex(shape)]
        step = None if self.step is None else int(np.max(self.step))
        return runs, step, tuple(size for size in shape if size > 1)
