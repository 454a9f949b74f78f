"""The contract of a mergeable statistic, and the simplest one."""

from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from rollscope.reducers.tree import Tree

T = TypeVar("T")


class Capacity(NamedTuple):
    """How much the reducers of one report can hold.

    Attributes:
        values: Of each array, for its percentiles and its histogram.
        updates: Rows of the rings that have one for each update.
        samples: The latest raw samples of an update.
        first_samples: The run's first raw samples, which are kept beside those.
    """

    values: int
    updates: int
    samples: int
    first_samples: int = 0


class Reducer(struct.PyTreeNode):
    """A pytree of fixed shape that absorbs later observations. With every leaf zero, it is empty."""

    def merge(self, later: Self) -> Self:
        raise NotImplementedError

    def emptied(self, capacity: Capacity) -> Self:
        return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.result_type(leaf)), self)

    def finish(self) -> "Reducer":
        """Shrink to what the host needs. This runs on the device, once a report."""
        return self

    def result(self) -> object:
        """Give what the callback's `summarize` receives. This runs on the host, with NumPy leaves."""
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
    """Apply `where` to each leaf of two pytrees."""
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), if_true, if_false)
