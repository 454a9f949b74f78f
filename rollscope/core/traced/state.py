"""A monitor's state: the carry, which outlives a report, and the window, which a report empties."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, struct, traverse_util

from rollscope.core.callback import Interval
from rollscope.core.traced.clock import Clock
from rollscope.core.traced.upgrade import carry_from_format_1
from rollscope.core.traced.window import ROOM_FOR_ONE_UPDATE, ROOM_UNDER_AUTO, Window
from rollscope.reducers.counter import Counter
from rollscope.reducers.episodes import with_open_episodes
from rollscope.reducers.sample import CAPACITY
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


@jax.tree_util.register_pytree_with_keys_class
class Growing(dict[str, jax.Array]):
    """A callback's carry that later releases may add to. An entry that a checkpoint lacks starts afresh."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, jax.Array]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), self[name]) for name in sorted(self)], tuple(sorted(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: Iterable[jax.Array]) -> Self:
        return cls(zip(names, arrays, strict=True))

    def fitting(self, saved: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Those of the saved entries that can stand in for its own."""
        return {
            name: saved[name] for name in self.keys() & saved.keys() if saved[name].shape == self[name].shape
        }


class MonitorState(struct.PyTreeNode):
    """A pytree whose structure never changes after `init`.

    Attributes:
        signals: The names of those that `init` was given.
        room: How many values each of the window's samples holds at least.
        unreported: Whether anything was observed since the last report.
        progress: Since the last call of `drain`: `IDLE`, `OBSERVED`, or `STEPPED` if a step was given too.
        replica: Which of a run's copies this is, under `pmap` or a named `vmap`.
    """

    signals: tuple[str, ...] = struct.field(pytree_node=False)
    report_every: Interval = struct.field(pytree_node=False)
    room: int = struct.field(pytree_node=False)
    carry: Carry
    window: Window
    unreported: jax.Array
    progress: jax.Array
    replica: jax.Array

    @property
    def step(self) -> Counter:
        return self.carry.clock.steps

    def reporting_every(self, updates: Interval) -> Self:
        """With room in the window for that interval. Under `"auto"`, the reporter keeps a longer one."""
        room = ROOM_FOR_ONE_UPDATE if updates in (1, "auto") else CAPACITY
        return self.replace(report_every=updates, room=room, window=self.window.resized(room))

    def for_forced_drains(self, minibatches: int = 0) -> Self:
        """A new state, for a loop with that many `minibatches` that drains only when the pace says so."""
        room = {1: ROOM_FOR_ONE_UPDATE, "auto": ROOM_UNDER_AUTO}.get(self.report_every, CAPACITY)
        return self.replace(room=max(room, minibatches)).emptied()

    def after_reset(self) -> Self:
        """All envs were reset, so their open episodes are gone."""
        carry = with_open_episodes(self.carry, lambda episodes: jax.tree.map(jnp.zeros_like, episodes))
        return self.replace(carry=carry)

    def emptied(self) -> Self:
        return self.replace(window=self.window.emptied(self.room), unreported=self.unreported & False)


def _carry_as_dict(carry: Carry) -> dict[str, Tree]:
    return serialization.to_state_dict(vars(carry))


def _carry_from_dict(template: Carry, saved: dict[str, Tree]) -> Carry:
    """Also takes what an earlier release wrote through `flax.serialization`."""
    flat = traverse_util.flatten_dict(saved, keep_empty_nodes=True)
    upgraded = traverse_util.unflatten_dict(carry_from_format_1(flat))
    return Carry(**serialization.from_state_dict(vars(template), {"callbacks": {}, **upgraded}))


serialization.register_serialization_state(Carry, _carry_as_dict, _carry_from_dict, override=True)
serialization.register_serialization_state(
    Growing, dict, lambda template, saved: Growing(template | template.fitting(saved)), override=True
)
