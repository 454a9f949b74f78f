"""One latch for all checks: an alarm fires once, and again only after its fault has cleared."""

import jax
import jax.numpy as jnp
import numpy as np

SLOTS = 64
"""A check's slot is its place in the catalogue. With spare ones, checkpoints fit a longer one too."""


def open_latch() -> jax.Array:
    """`[3, slot]`: when each check last found no fault, last found one, and fired. -1 is never."""
    return jnp.full((3, SLOTS), -1, jnp.int32)


def latched(
    latch: jax.Array,
    update: jax.Array,
    bad: jax.Array,
    looked: np.ndarray,
    waits: np.ndarray,
    repeats: np.ndarray,
    patience: int,
) -> tuple[jax.Array, jax.Array]:
    """The next latch, and which checks fire. The arguments from `bad` to `repeats` go by slot.

    Args:
        looked: Those that had their signals. `bad` is false for the others.
        waits: For how many updates in a row a fault must be found.
        repeats: Those that read every signal. They may fire at several within one update, and are sure
            that a fault has cleared without another look.
        patience: How many updates without the fault clear it.
    """
    last_good, last_bad, fired = latch
    fired = jnp.where(repeats & (update - last_bad > patience), -1, fired)
    last_good, last_bad = jnp.where(looked & ~bad, update, last_good), jnp.where(bad, update, last_bad)
    fires = bad & ((fired < 0) | (repeats & (fired == update))) & (update - last_good >= waits)
    fired = jnp.where(fires, update, jnp.where(looked & (update - last_bad > patience), -1, fired))
    return jnp.stack([last_good, last_bad, fired]), fires


def has_fired(latch: jax.Array) -> jax.Array:
    """By slot: the checks whose alarm still stands."""
    return latch[2] >= 0
