"""How well the critic predicts its targets."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from rollscope.callbacks.actor import masked_mean
from rollscope.core.callback import Callback, Signals
from rollscope.core.signals import paired
from rollscope.reducers.stats import Stats
from rollscope.reducers.tree import join

_PAIR = "`value` and `value_target`"


class ExplainedVariance(Callback):
    """From the rollout, so it judges the critic before it has trained on this data."""

    needs = ("rollout.value", "rollout.value_target")

    def measure(self, signals: Signals) -> dict[str, Any]:
        rollout = signals.rollout
        errors, targets = {}, {}
        for name, (value, target) in paired(rollout.value, rollout.value_target, _PAIR).items():
            errors[name] = value - target
            targets[name] = jnp.where(jnp.isfinite(value), target, jnp.nan)  # both over the same steps
        return {
            "critic/bias": Stats(errors, mask=rollout.valid, only="mean"),
            "_target": Stats(targets, mask=rollout.valid),
        }

    def summarize(self, window: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(window)
        for key, target in window.items():
            if key.startswith("_target") and target.std > 0:
                name = key.removeprefix("_target").removeprefix("/")
                error = window[join("critic/bias", name)]
                values[join("critic/explained_variance", name)] = 1 - (error.std / target.std) ** 2
        return values


class CriticR2(Callback):
    """From each minibatch, with the critic as it is then."""

    needs = ("minibatch.value", "minibatch.value_target")

    def measure(self, signals: Signals) -> dict[str, Any]:
        minibatch, values = signals.minibatch, {}
        for name, (value, target) in paired(minibatch.value, minibatch.value_target, _PAIR).items():
            mean = masked_mean(name, target, minibatch.valid)
            variance = masked_mean(name, jnp.square(target - mean), minibatch.valid)
            error = masked_mean(name, jnp.square(target - value), minibatch.valid)
            constant = variance <= jnp.square(mean * 1e-6)  # up to the rounding of the mean
            values[join("losses/critic_R^2", name)] = Stats(1 - error / variance, mask=~constant)
        return values
