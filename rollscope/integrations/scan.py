"""Metrics for a training loop that is one `lax.scan`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rollscope.core.errors import InputError
from rollscope.core.monitor import Monitor
from rollscope.core.packet import Packet
from rollscope.core.reporter import Reporter
from rollscope.core.signals import Minibatch
from rollscope.core.state import MonitorState

__all__ = ["monitored_scan"]


def monitored_scan(
    monitor: Monitor,
    update: Callable[[Any, Any], tuple[Any, Mapping[str, Any]]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    stream: Reporter | None = None,
) -> tuple[Any, Packet | None]:
    """`lax.scan`, for an `update` whose second result is a dict of what `Monitor.observe` takes.

    The signals are reduced after each update and never stacked. A `minibatch` may hold all of an update's
    gradient steps on its leading axes, as the scans over epochs and minibatches return them.

    Args:
        stream: Report to it while the loop runs, and return no packets.

    Returns:
        The last carry, and the stacked packets for `Reporter.report`.
    """
    first_input = jax.tree.map(lambda leaf: leaf[0], xs)
    traced = jax.jit(update)  # traced once, for both the shapes and the loop
    examples = traced.eval_shape(init, first_input)[1]
    if not isinstance(examples, Mapping):
        raise InputError("`update` must return its carry and a dict of signals, such as {'rollout': ...}.")
    examples = dict(examples)
    if examples.get("minibatch") is not None:
        examples["minibatch"] = jax.eval_shape(
            lambda stacked: jax.tree.map(lambda leaf: leaf[0], _by_step(stacked)), examples["minibatch"]
        )

    def drained(state: MonitorState, force: bool = False) -> tuple[MonitorState, Packet | None]:
        state, packet = monitor.drain(state, force=force)
        if stream is None:
            return state, packet
        stream.stream(packet)
        return state, None

    def step(both: tuple[Any, MonitorState], inputs: Any) -> tuple[tuple[Any, MonitorState], Packet | None]:
        carry, signals = traced(both[0], inputs)
        rest = dict(signals)
        state = monitor.observe(both[1], rollout=rest.pop("rollout", None))
        if (stacked := rest.pop("minibatch", None)) is not None:
            state, _ = lax.scan(
                lambda state, one: (monitor.observe(state, minibatch=one), None), state, _by_step(stacked)
            )
        state, packet = drained(monitor.observe(state, **rest))
        return (carry, state), packet

    (carry, state), packets = lax.scan(step, (init, monitor.init(**examples)), xs, length)
    if monitor.report_every > 1:
        _, last = drained(state, force=True)
        packets = jax.tree.map(lambda earlier, last: jnp.concatenate([earlier, last[None]]), packets, last)
    return carry, packets


def _by_step(stacked: Minibatch) -> Minibatch:
    """One leading axis of gradient steps. A loss is one number a step, and the other arrays one a sample."""
    losses = jax.tree.leaves(stacked.losses)
    samples = jax.tree.leaves((stacked.log_ratio, stacked.value))
    steps = losses[0].shape if losses else samples[0].shape[:-1] if samples else ()

    def flattened(leaf: Any) -> jax.Array:
        leaf = jnp.broadcast_to(leaf, steps) if jnp.ndim(leaf) == 0 else leaf
        if leaf.shape[: len(steps)] != steps:
            raise InputError(f"The minibatch's arrays must all lead with {steps}, but one is {leaf.shape}.")
        return leaf.reshape(-1, *leaf.shape[len(steps) :])

    return jax.tree.map(flattened, stacked)
