"""A monitor's state: the carry, which outlives a report, and the windows, which a report empties."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from rollscope.core.clock import Clock
from rollscope.core.records import HISTOGRAM_BINS
from rollscope.reducers.counter import Counter
from rollscope.reducers.reducer import Reducer
from rollscope.reducers.window import Digest, Window

ReducerKey = tuple[str, str]
"""The callback's name and the value's."""


class Carry(struct.PyTreeNode):
    """All that a checkpoint needs.

    Attributes:
        callbacks: Each callback's own carry.
        drains: Calls of `drain` so far.
        gradient_steps: How many steps of a watched optimiser were read.
        resetting: Under next-step autoreset, the agents that are done. After all are, a dummy step follows.
    """

    clock: Clock
    callbacks: dict[str, Any]
    drains: jax.Array
    gradient_steps: jax.Array
    resetting: jax.Array | None


class Report(struct.PyTreeNode):
    """The contents of a packet."""

    callbacks: tuple[str, ...] = struct.field(pytree_node=False)
    steps: Counter
    digest: Digest | None
    reducers: dict[ReducerKey, Reducer]

    def windows(self) -> Mapping[str, dict[str, Any]]:
        """On the host: what each callback summarises."""
        windows: dict[str, dict[str, Any]] = {name: {} for name in self.callbacks}
        for summary in self.digest.summaries() if self.digest else ():
            windows[summary.series.owner][summary.series.name] = summary
        for (owner, name), reducer in self.reducers.items():
            windows[owner][name] = reducer.result()
        return windows


class MonitorState(struct.PyTreeNode):
    """A pytree whose structure never changes after `init`.

    Attributes:
        callbacks: The names of those that run.
        signals: The names of those that `init` was given.
        unreported: Whether anything was observed since the last report.
    """

    callbacks: tuple[str, ...] = struct.field(pytree_node=False)
    signals: tuple[str, ...] = struct.field(pytree_node=False)
    carry: Carry
    windows: dict[str, Window]
    reducers: dict[ReducerKey, Reducer]
    unreported: jax.Array

    def report(self) -> Report:
        windows = [self.windows[place] for place in sorted(self.windows)]
        digest = Digest.of(windows, HISTOGRAM_BINS) if windows else None
        reducers = {key: reducer.finish() for key, reducer in self.reducers.items()}
        return Report(self.callbacks, self.carry.clock.steps, digest, reducers)

    def without_window(self) -> Self:
        return self.replace(windows={}, reducers={})

    def emptied(self) -> Self:
        return self.replace(
            windows={place: window.emptied() for place, window in self.windows.items()},
            reducers=jax.tree.map(jnp.zeros_like, self.reducers),
            unreported=jnp.zeros_like(self.unreported),
        )
