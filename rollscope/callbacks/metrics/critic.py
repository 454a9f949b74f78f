"""How well the critic predicts its targets."""

from collections.abc import Mapping

import jax.numpy as jnp

from rollscope.callbacks.part import Part
from rollscope.core.callback import Signals
from rollscope.core.signals.minibatch import masked_mean, values_and_targets
from rollscope.reducers.stats import Stats, Summary
from rollscope.reducers.tree import join


class ExplainedVariance(Part):
    """Judges the critic on the rollout, before it has trained on that data."""

    needs = ("rollout.value", "rollout.value_target")
    is_only_shown = True

    def measure(self, signals: Signals) -> dict[str, Stats]:
        rollout, values = signals.rollout, {}
        for name, (value, target) in values_and_targets(rollout.value, rollout.value_target).items():
            explains = self.keeps(join("critic/explained_variance", name))
            if explains or self.keeps(join("critic/bias", name)):
                values[join("_error", name)] = Stats(value - target, mask=rollout.valid, only="mean")
            if explains:  # over the same steps as the errors
                values[join("_target", name)] = Stats(
                    jnp.where(jnp.isfinite(value), target, jnp.nan), mask=rollout.valid
                )
        return values

    def summarize(self, window: Mapping[str, Summary]) -> dict[str, object]:
        values: dict[str, object] = {}
        for key, summary in window.items():
            kind, _, name = key.partition("/")
            if kind == "_error":
                values[join("critic/bias", name)] = summary
            elif summary.std > 0:
                error = window[join("_error", name)]
                values[join("critic/explained_variance", name)] = 1 - (error.std / summary.std) ** 2
        return values


class CriticR2(Part):
    """Judges the critic on each minibatch, as it is at that step."""

    needs = ("minibatch.value", "minibatch.value_target")

    def measure(self, signals: Signals) -> dict[str, Stats]:
        minibatch, values = signals.minibatch, {}
        for name, (value, target) in values_and_targets(minibatch.value, minibatch.value_target).items():
            mean = masked_mean(name, target, minibatch.valid)
            variance = masked_mean(name, jnp.square(target - mean), minibatch.valid)
            error = masked_mean(name, jnp.square(target - value), minibatch.valid)
            constant = variance <= jnp.square(mean * 1e-6)  # up to the rounding of the mean
            values[join("losses/critic_R^2", name)] = Stats(1 - error / variance, mask=~constant)
        return values
