"""Loss terms and the learning rate."""

import jax.numpy as jnp

from rollscope.callbacks.part import Part
from rollscope.core.callback import Signals
from rollscope.reducers.reducer import Last
from rollscope.reducers.stats import Stats


class Losses(Part):
    needs = ("minibatch.losses",)

    def measure(self, signals: Signals) -> dict[str, Stats]:
        return {"losses": Stats(signals.minibatch.losses)}


class LearningRate(Part):
    needs = ("minibatch.learning_rate",)

    def measure(self, signals: Signals) -> dict[str, Last]:
        rate = jnp.ravel(signals.minibatch.learning_rate)[-1].astype(float)
        return {"learning_rate": Last(rate)} if self.keeps("learning_rate") else {}
