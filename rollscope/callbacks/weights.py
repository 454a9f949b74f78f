"""All parameters pooled, and the norm of the whole gradient."""

import warnings
from typing import Any

import jax.numpy as jnp

from rollscope.core.callback import Callback, Signals
from rollscope.reducers.stats import Stats


class Weights(Callback):
    needs = ("params",)

    def init(self, signals: Signals) -> None:
        if not signals.params:
            warnings.warn("The network has no parameters, so `weights` is not logged.", stacklevel=1)

    def measure(self, signals: Signals) -> dict[str, Any]:
        arrays = [array.astype(float).ravel() for array in signals.params.values()]
        return {"weights": jnp.concatenate(arrays)} if arrays else {}


class GradNorm(Callback):
    needs = ("gradients",)

    def measure(self, signals: Signals) -> dict[str, Any]:
        return {"grad_norm": Stats(signals.gradients.global_norm(), mask=signals.gradients.fresh)}
