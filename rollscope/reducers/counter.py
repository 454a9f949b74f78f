"""A count that neither wraps at 2^31 nor rounds at 2^24, with x64 off."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


class Counter(struct.PyTreeNode):
    """64 bits in two words. Any shape: it counts elementwise."""

    low: jax.Array
    high: jax.Array

    @classmethod
    def of(cls, count: int | np.integer | jax.Array) -> Self:
        """Count from a Python int of any size, or from an array of counts below 2^32."""
        if isinstance(count, int | np.integer):
            count = int(count)
            return cls(jnp.asarray(np.uint32(count % 2**32)), jnp.asarray(np.uint32(count >> 32)))
        low = count.astype(jnp.uint32)
        return cls(low, jnp.zeros_like(low))

    def __add__(self, other: Self) -> Self:
        low = self.low + other.low
        return self.replace(low=low, high=self.high + other.high + (low < self.low))

    def approximate(self) -> jax.Array:
        return self.low.astype(float) + self.high.astype(float) * 2.0**32

    def exact(self) -> Any:
        """On the host, give a Python int, or a list of them."""
        return (np.asarray(self.high, np.int64) << 32 | np.asarray(self.low, np.int64)).tolist()
