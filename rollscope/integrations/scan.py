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
    state: MonitorState | None = None,
    minibatch_axes: int | None = None,
    stream: Reporter | None = None,
) -> tuple[Any, MonitorState, Packet | None]:
    """`lax.scan`, for an `update` whose second result is a dict of what `Monitor.observe` takes.

    The signals are reduced after each update and never stacked.

    Args:
        state: What an earlier call returned, when a run is scanned in chunks.
        minibatch_axes: How many leading axes of the `minibatch` count gradient steps, as the scans over
            epochs and minibatches stack them.
        stream: Report to it while the loop runs, and return no packets.

    Returns:
        The last carry, the monitor's state, and the stacked packets for `Reporter.report`.
    """
    first_input = jax.tree.map(lambda leaf: leaf[0], xs)
    traced = jax.jit(update)  # traced once, for both the shapes and the loop
    examples = traced.eval_shape(init, first_input)[1]
    if not isinstance(examples, Mapping):
        raise InputError("`update` must return its carry and a dict of signals, such as {'rollout': ...}.")
    examples = dict(examples)
    if examples.get("minibatch") is not None:
        examples["minibatch"] = jax.eval_shape(
            lambda stacked: jax.tree.map(lambda leaf: leaf[0], _by_step(stacked, minibatch_axes)),
            examples["minibatch"],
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
                lambda state, one: (monitor.observe(state, minibatch=one), None),
                state,
                _by_step(stacked, minibatch_axes),
            )
        state, packet = drained(monitor.observe(state, **rest))
        return (carry, state), packet

    (carry, last_state), packets = lax.scan(step, (init, state or monitor.init(**examples)), xs, length)
    if monitor.report_every > 1:
        last_state, last = drained(last_state, force=True)
        packets = jax.tree.map(lambda earlier, last: jnp.concatenate([earlier, last[None]]), packets, last)
    return carry, last_state, packets


def _by_step(stacked: Minibatch, axes: int | None) -> Minibatch:
    """With one leading axis of gradient steps. A single number, such as the clip range, holds for all."""
    if axes is None:
        raise InputError(
            "With a `minibatch`, set `minibatch_axes` to how many of its leading axes count gradient steps: "
            "2 for [epoch, minibatch, ...], or 0 for a single step."
        )
    shapes = {jnp.shape(leaf)[:axes] for leaf in jax.tree.leaves(stacked) if jnp.ndim(leaf)} or {()}
    if len(shapes) > 1:
        raise InputError(
            f"The minibatch's arrays must share their first {axes} axes, but have {sorted(shapes)}."
        )
    (steps,) = shapes

    def flattened(leaf: Any) -> jax.Array:
        leaf = jnp.broadcast_to(leaf, steps) if jnp.ndim(leaf) == 0 else leaf
        return leaf.reshape(-1, *leaf.shape[len(steps) :])

    return jax.tree.map(flattened, stacked)
