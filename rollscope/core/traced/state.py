"""A monitor's state: the carry, which outlives a report, and the window, which a report empties."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import serialization, struct, traverse_util

from rollscope.core.callback import Interval
from rollscope.core.signals.clock import Clock
from rollscope.core.traced.upgrade import upgraded_carry
from rollscope.core.traced.window import ONE_UPDATE, Window, capacity_for
from rollscope.reducers.counter import Counter
from rollscope.reducers.episodes import with_open_episodes
from rollscope.reducers.reducer import Capacity
from rollscope.reducers.tree import Tree

IDLE, OBSERVED, STEPPED = range(3)


class Carry(struct.PyTreeNode):
    """All that a checkpoint needs.

    Attributes:
        callbacks: The carry of each callback that has one.
        drains: Calls of `drain` so far, but for forced ones that followed another at once.
        gradient_steps: How many steps of a watched optimiser were read.
        resetting: Under next-step autoreset, the agents that are done. After all are, a dummy step follows.
    """

    clock: Clock
    callbacks: dict[str, Tree]
    drains: jax.Array
    gradient_steps: jax.Array
    resetting: jax.Array | None


class MonitorState(struct.PyTreeNode):
    """A pytree whose structure never changes after `init`.

    Attributes:
        signals: The names of those that `init` was given.
        samples: The latest raw samples, which stay until later ones replace them.
        unreported: Whether anything was observed since the last report.
        progress: Since the last call of `drain`: `IDLE`, `OBSERVED`, or `STEPPED` if a step was given too.
        replica: Which of a run's copies this is, under `pmap` or a named `vmap`.
    """

    signals: tuple[str, ...] = struct.field(pytree_node=False)
    report_every: Interval = struct.field(pytree_node=False)
    capacity: Capacity = struct.field(pytree_node=False)
    carry: Carry
    window: Window
    samples: Window
    unreported: jax.Array
    progress: jax.Array
    replica: jax.Array

    @property
    def step(self) -> Counter:
        return self.carry.clock.steps

    def resized(self, capacity: Capacity) -> Self:
        window, samples = (each.resized(capacity) for each in (self.window, self.samples))
        return self.replace(capacity=capacity, window=window, samples=samples)

    def for_forced_drains(self, minibatches: int = 0) -> Self:
        """Size a new state for a loop of that many `minibatches` an update, which drains only to report."""
        capacity = ONE_UPDATE if self.report_every == 1 else capacity_for(self.report_every)
        capacity = capacity._replace(values=max(capacity.values, minibatches))
        return self.replace(capacity=capacity, samples=self.samples.emptied(capacity)).emptied()

    def after_reset(self) -> Self:
        """Drop the open episodes, since all envs were reset."""
        carry = with_open_episodes(self.carry, lambda episodes: jax.tree.map(jnp.zeros_like, episodes))
        return self.replace(carry=carry)

    def emptied(self) -> Self:
        return self.replace(window=self.window.emptied(self.capacity), unreported=self.unreported & False)


def _carry_as_dict(carry: Carry) -> dict[str, Tree]:
    return serialization.to_state_dict(vars(carry))


def _carry_from_dict(template: Carry, saved: dict[str, Tree]) -> Carry:
    """Restore a carry that this release or an earlier one wrote through `flax.serialization`."""
    flat = traverse_util.flatten_dict(saved, keep_empty_nodes=True)
    upgraded = traverse_util.unflatten_dict(upgraded_carry(flat))
    return Carry(**serialization.from_state_dict(vars(template), {"callbacks": {}, **upgraded}))


serialization.register_serialization_state(Carry, _carry_as_dict, _carry_from_dict, override=True)
