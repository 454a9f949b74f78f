"""The contract of a mergeable statistic, and the two simplest ones."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct


class Reducer(struct.PyTreeNode):
    """A pytree of fixed shape that absorbs later observations. With every leaf zero, it is empty."""

    def merge(self, later: Self) -> Self:
        raise NotImplementedError

    def finish(self) -> "Reducer":
        """On the device, once a report: shrink to what the host needs."""
        return self

    def result(self) -> Any:
        """On the host, with NumPy leaves: what the callback's `summarize` receives."""
        return self


class Last(Reducer):
    """The latest value, of any pytree, among the observations in which it `happened`."""

    value: Any
    happened: jax.Array | bool = True

    def merge(self, later: Self) -> Self:
        return choose(later.happened, later, self)

    def result(self) -> Any:
        return self.value if self.happened else None


class First(Last):
    """The earliest such value."""

    def merge(self, later: Self) -> Self:
        return choose(self.happened, self, later)


def choose(condition: jax.Array | bool, if_true: Any, if_false: Any) -> Any:
    """`where` over pytrees."""
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), if_true, if_false)
