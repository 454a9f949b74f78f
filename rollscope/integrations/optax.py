"""Gradient and update statistics for any optax optimiser."""

from typing import Any, NamedTuple

import optax

from rollscope.core.errors import checked_count
from rollscope.core.signals.parameters import GradientLog

__all__ = ["watch"]


class WatchState(NamedTuple):
    inner: optax.OptState
    log: GradientLog


def watch(
    optimizer: optax.GradientTransformation, *, steps: int = 512
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that its state also keeps each array's gradient and update norm.

    Give that state to the monitor as `optimizer=`, for `GRAD_NORM`, `LAYERS` and the gradient alarms. Wrap
    the whole chain, so that gradients are seen before they are clipped.

    Args:
        steps: The most gradient steps between two calls of `observe`. Earlier ones are not counted.
    """
    inner, size = optax.with_extra_args_support(optimizer), checked_count("steps", steps)

    def init(params: optax.Params) -> WatchState:
        return WatchState(inner.init(params), GradientLog.empty(params, size))

    def update(
        grads: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, WatchState]:
        updates, inner_state = inner.update(grads, state.inner, params, **extra)
        return updates, WatchState(inner_state, state.log.append(grads, updates))

    return optax.GradientTransformationExtraArgs(init, update)
