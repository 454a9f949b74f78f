"""One latch for all checks: an alarm fires once, and again only after its fault has cleared."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

SLOTS = 64
"""A check's slot is its place in the catalogue. With spare ones, checkpoints fit a longer one too."""


class Latch(struct.PyTreeNode):
    """What each check has seen so far.

    Attributes:
        updates: `[3, slot]`: when each check last found no fault, last found one, and fired. -1 is never.
    """

    updates: jax.Array

    @classmethod
    def start(cls) -> Self:
        return cls(jnp.full((3, SLOTS), -1, jnp.int32))

    def after(
        self,
        update: jax.Array,
        bad: jax.Array,
        looked: np.ndarray,
        waits: np.ndarray,
        repeats: np.ndarray,
        patience: int,
    ) -> tuple[Self, jax.Array]:
        """The next latch, and which checks fire. All arguments but the first and last go by slot.

        Args:
            looked: Those that had their signals. `bad` is false for the others.
            waits: For how many updates in a row a fault must be found.
            repeats: Those that read every signal. They may fire at several within one update, and are
                sure that a fault has cleared without another look.
            patience: How many updates without the fault clear it.
        """
        last_good, last_bad, fired = self.updates
        fired = jnp.where(repeats & (update - last_bad > patience), -1, fired)
        last_good, last_bad = jnp.where(looked & ~bad, update, last_good), jnp.where(bad, update, last_bad)
        fires = bad & ((fired < 0) | (repeats & (fired == update))) & (update - last_good >= waits)
        fired = jnp.where(fires, update, jnp.where(looked & (update - last_bad > patience), -1, fired))
        return self.replace(updates=jnp.stack([last_good, last_bad, fired])), fires
