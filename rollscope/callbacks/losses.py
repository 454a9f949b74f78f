"""Loss terms and the learning rate."""

from typing import Any

import jax.numpy as jnp

from rollscope.core.callback import Callback, Signals
from rollscope.reducers.reducer import Last


class Losses(Callback):
    needs = ("minibatch.losses",)

    def measure(self, signals: Signals) -> dict[str, Any]:
        return {"losses": signals.minibatch.losses}


class LearningRate(Callback):
    needs = ("minibatch.learning_rate",)

    def measure(self, signals: Signals) -> dict[str, Any]:
        return {"learning_rate": Last(jnp.ravel(signals.minibatch.learning_rate)[-1].astype(float))}
