"""Loss terms, a gradient step's other metrics, and the learning rate."""

from rollscope.callbacks.part import Part
from rollscope.core.callback import Signals
from rollscope.core.signals.minibatch import any_valid
from rollscope.reducers.reducer import Last
from rollscope.reducers.stats import Stats
from rollscope.reducers.tree import named_arrays


class Losses(Part):
    needs = ("minibatch.losses",)

    def measure(self, signals: Signals) -> dict[str, Stats]:
        return {"losses": Stats(signals.minibatch.losses, mask=any_valid(signals.minibatch))}


class MinibatchMetrics(Part):
    needs = ("minibatch.metrics",)

    @property
    def expects(self) -> tuple[str, ...]:
        return ()

    def measure(self, signals: Signals) -> dict[str, Stats]:
        return {"minibatch": Stats(signals.minibatch.metrics, mask=signals.minibatch.valid)}


class LearningRate(Part):
    needs = ("minibatch.learning_rate",)

    def measure(self, signals: Signals) -> dict[str, Last]:
        rates = named_arrays(signals.minibatch.learning_rate, "learning_rate").items()
        return {key: Last(rate.ravel()[-1].astype(float)) for key, rate in rates if self.keeps(key)}
