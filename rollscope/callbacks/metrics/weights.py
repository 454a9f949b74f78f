"""All parameters pooled, and the norm of the whole gradient."""

import warnings

import jax.numpy as jnp

from rollscope.callbacks.part import Part
from rollscope.core.callback import Signals
from rollscope.reducers.stats import Pooled, Stats


class Weights(Part):
    needs = ("params",)

    def init(self, signals: Signals) -> None:
        if not signals.params:
            warnings.warn("The network has no parameters, so `weights` is not logged.", stacklevel=1)

    def measure(self, signals: Signals) -> dict[str, Stats]:
        arrays = [abs(array) if jnp.iscomplexobj(array) else array for array in signals.params.values()]
        return {"weights": Pooled(arrays)}


class GradNorm(Part):
    needs = ("gradients",)

    def measure(self, signals: Signals) -> dict[str, Stats]:
        return {"grad_norm": Stats(signals.gradients.global_norm(), mask=signals.gradients.fresh)}
