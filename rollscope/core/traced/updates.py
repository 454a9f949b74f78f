"""Observes a whole update, whose gradient steps come stacked as a scan returns them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from rollscope.core.errors import InputError
from rollscope.core.signals import Minibatch
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.state import MonitorState
from rollscope.reducers.tree import Tree


def init_for_updates(
    monitor: Monitor, signals: Mapping[str, Tree], minibatch_axes: int | None
) -> MonitorState:
    """Make the first state from an example of an update's signals."""

    def first_step(stacked: Minibatch) -> Minibatch:
        return jax.tree.map(lambda leaf: leaf[0], _by_step(stacked, minibatch_axes))

    stacked = signals.get("minibatch")
    return monitor.init(**{**signals, "minibatch": stacked and jax.eval_shape(first_step, stacked)})


def observe_update(
    monitor: Monitor, state: MonitorState, signals: Mapping[str, Tree], minibatch_axes: int | None
) -> MonitorState:
    """Observe an update's signals in the order in which data flows."""
    rest = dict(signals)
    state = monitor.observe(
        state, rollout=rest.pop("rollout", None), activations=rest.pop("activations", None)
    )
    if (stacked := rest.pop("minibatch", None)) is not None:
        steps = _by_step(stacked, minibatch_axes)
        state, _ = lax.scan(lambda state, one: (monitor.observe(state, minibatch=one), None), state, steps)
    return monitor.observe(state, **rest)


def _by_step(stacked: Minibatch, axes: int | None) -> Minibatch:
    """Give each array one leading axis of steps. A single number, such as the clip range, holds for all."""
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

    def flattened(leaf: jax.Array) -> jax.Array:
        leaf = jnp.broadcast_to(leaf, steps) if jnp.ndim(leaf) == 0 else leaf
        return leaf.reshape(-1, *leaf.shape[len(steps) :])

    return jax.tree.map(flattened, stacked)
