"""Metrics for a training loop that is one `lax.scan`."""

from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from rollscope.core.errors import InputError
from rollscope.core.host.pace import interval_for, warn_of_fixed_interval
from rollscope.core.reporter import Reporter
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.packet import Packet
from rollscope.core.traced.state import MonitorState
from rollscope.core.traced.updates import init_for_updates, observe_update
from rollscope.core.traced.window import capacity_for
from rollscope.reducers.tree import Tree

__all__ = ["monitored_scan"]

Carry = TypeVar("Carry")

_MOST_SAMPLES = 64
"""A scan that has more keeps those of the run's start, and its own last ones."""


def monitored_scan(
    monitor: Monitor,
    update: Callable[
        [Carry, Tree], tuple[Carry, Mapping[str, Tree]] | tuple[Carry, Mapping[str, Tree], Tree]
    ],
    init: Carry,
    xs: Tree = None,
    length: int | None = None,
    *,
    state: MonitorState | None = None,
    minibatch_axes: int | None = None,
    stream: Reporter | None = None,
    final: bool = True,
) -> tuple[Tree, ...]:
    """Run `lax.scan` for an `update` whose second result is a dict of what `Monitor.observe` takes.

    The signals are reduced after each update and never stacked. A third result holds the loop's own outputs.

    Args:
        state: What an earlier call returned, when a run is scanned in chunks.
        minibatch_axes: How many leading axes of the `minibatch` count gradient steps, as the scans over
            epochs and minibatches stack them.
        stream: Report to it while the loop runs, and return no packets.
        final: Also report the updates that are left over at the end. With False they wait in the state for
            the next chunk, so that chunks give exactly the reports of one long scan.

    Returns:
        The last carry, the monitor's state, and the stacked packets for `Reporter.report`. If `update` has
        a third result, a fourth follows: those outputs, stacked.
    """
    first_input = jax.tree.map(lambda leaf: leaf[0], xs)
    traced = jax.jit(update)  # traced once, for both the shapes and the loop
    examples = traced.eval_shape(init, first_input)[1]
    if not isinstance(examples, Mapping):
        raise InputError(
            "`update` must return its carry, a dict of signals such as {'rollout': ...}, and then any "
            "outputs of its own."
        )
    state = state or init_for_updates(monitor, examples, minibatch_axes)
    updates = len(jax.tree.leaves(xs)[0]) if length is None else length
    every, capacity = asked, own_capacity = state.report_every, state.capacity
    if every == "auto":
        warn_of_fixed_interval(every := interval_for(updates))
        capacity = capacity_for(every) if every > 1 else capacity
    capacity = capacity._replace(updates=min(every + 1, capacity.updates))
    if not stream:  # a scheduled sample may be followed by one of a truncation
        samples = min(updates, 2 * (updates.bit_length() + updates // 512 + 1)) + 1
        first = _MOST_SAMPLES // 2 if samples > _MOST_SAMPLES else capacity.first_samples
        capacity = capacity._replace(samples=min(samples, _MOST_SAMPLES - first), first_samples=first)
    state = state.replace(report_every=every).resized(capacity)
    outbox = _Outbox.of(monitor, state, updates if every == 1 else updates // every + 2, stream)

    def step(
        loop: tuple[Carry, MonitorState, _Outbox], inputs: Tree
    ) -> tuple[tuple[Carry, MonitorState, _Outbox], list[Tree]]:
        carry, state, outbox = loop
        carry, signals, *outputs = traced(carry, inputs)
        state, packet = monitor.drain(observe_update(monitor, state, signals, minibatch_axes))
        return (carry, state, outbox.put(packet)), outputs

    (carry, state, outbox), outputs = lax.scan(step, (init, state, outbox), xs, length)
    if every > 1 and (final or asked == "auto"):
        state, packet = monitor.drain(state, force=True)
        outbox = outbox.put(packet)
    samples = jax.tree.map(lambda leaf: leaf[None], state.samples)
    packets = outbox.packets and outbox.packets.replace(samples=samples)
    return carry, state.replace(report_every=asked).resized(own_capacity), packets, *outputs


class _Outbox(struct.PyTreeNode):
    """Streams packets, or keeps those that are due in the first `count` rows of one array."""

    stream: Reporter | None = struct.field(pytree_node=False)
    packets: Packet | None
    count: jax.Array

    @classmethod
    def of(cls, monitor: Monitor, state: MonitorState, rows: int, stream: Reporter | None) -> Self:
        shapes = jax.eval_shape(monitor.drain, state)[1].replace(samples=None)
        packets = None if stream else shapes.replace(words=jnp.zeros((rows, *shapes.words.shape), jnp.uint32))
        return cls(stream, packets, jnp.int32(0))

    def put(self, packet: Packet) -> Self:
        if self.stream:
            self.stream.stream(packet)
        if not self.packets:
            return self
        words = self.packets.words.at[self.count].set(packet.words, mode="drop")
        return self.replace(packets=self.packets.replace(words=words), count=self.count + packet.due)
