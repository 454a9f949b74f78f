"""The contract of a mergeable statistic, and the simplest one."""

from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from rollscope.reducers.tree import Tree

T = TypeVar("T")


class Reducer(struct.PyTreeNode):
    """A pytree of fixed shape that absorbs later observations. With every leaf zero, it is empty."""

    def merge(self, later: Self) -> Self:
        raise NotImplementedError

    def finish(self) -> "Reducer":
        """On the device, once a report: shrink to what the host needs."""
        return self

    def result(self) -> object:
        """On the host, with NumPy leaves: what the callback's `summarize` receives."""
        return self


class Last(Reducer):
    """The latest value, of any pytree, among the observations in which it `happened`."""

    value: Tree
    happened: jax.Array | bool = True

    def merge(self, later: Self) -> Self:
        return choose(later.happened, later, self)

    def result(self) -> Tree:
        return self.value if self.happened else None


def choose(condition: jax.Array | bool, if_true: T, if_false: T) -> T:
    """`where` over pytrees."""
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), if_true, if_false)
