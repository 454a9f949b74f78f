"""What the checks send to the host."""

from collections.abc import Iterator, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from rollscope.callbacks.health.check import Finding, Reading
from rollscope.core.errors import InputError
from rollscope.reducers.kernels import placed
from rollscope.reducers.reducer import Reducer


class Evidence(Reducer):
    """For the checks of one signal, what each had read when it first fired.

    Attributes:
        checks: Each one's slot, and the names to which its evidence refers.
        rows: For each check, whether it fired and then its evidence, padded with zeros.
    """

    checks: tuple[tuple[int, tuple[str, ...]], ...] = struct.field(pytree_node=False)
    rows: jax.Array

    @classmethod
    def of(cls, readings: Mapping[int, Reading], fires: jax.Array) -> Self:
        width = 1 + max(sum(map(jnp.size, reading.evidence)) for reading in readings.values())
        parts: dict[int, ArrayLike] = {}
        for row, (slot, reading) in enumerate(readings.items()):
            starts = np.cumsum([row * width, 1, *map(jnp.size, reading.evidence)]).tolist()
            parts.update(zip(starts, (fires[slot], *reading.evidence), strict=False))
        rows = placed(parts, len(readings) * width).reshape(-1, width)
        return cls(tuple((slot, reading.names) for slot, reading in readings.items()), rows)

    def merge(self, later: Self) -> Self:
        rows = later.rows
        if later.checks != self.checks:  # the signal came without some of its fields
            if strays := [names for slot, names in later.checks if (slot, names) not in self.checks]:
                raise InputError(
                    f"HEALTH got {', '.join(strays[0])}, unlike the examples that `init` was given."
                )
            own = np.array([self.checks.index(check) for check in later.checks])
            rows = jnp.zeros_like(self.rows).at[own, : rows.shape[1]].set(rows)
        return self.replace(rows=jnp.where(self.rows[:, :1] > 0, self.rows, rows))

    def findings(self, place: str) -> Iterator[tuple[int, Finding]]:
        """On the host: the slot and the finding of each check that fired."""
        for (slot, names), (fired, *numbers) in zip(self.checks, self.rows.tolist(), strict=True):
            if fired:
                yield slot, Finding(place, numbers, names)


class Outlook(Reducer):
    """What the host needs, of one signal, to say how every check stands.

    Attributes:
        given: The paths of those of its fields that `init` saw.
        flags: Whether this is the start of the run, and then by slot, whether a check's alarm has stood.
            Signals that come with each minibatch are spared them.
    """

    given: tuple[str, ...] = struct.field(pytree_node=False)
    flags: jax.Array | None

    def merge(self, later: Self) -> Self:
        return self.replace(flags=jax.tree.map(jnp.logical_or, self.flags, later.flags))
