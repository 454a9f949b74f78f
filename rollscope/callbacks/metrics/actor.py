"""How far each gradient step has moved the policy, and how random it still is."""

import jax
import jax.numpy as jnp

from rollscope.callbacks.part import Part
from rollscope.core.callback import Signals
from rollscope.core.signals.minibatch import (
    any_valid,
    approx_kl,
    log_ratios,
    masked_mean,
    mean_entropy,
    ratio_error,
)
from rollscope.reducers.stats import Stats


class PolicyShift(Part):
    needs = ("minibatch.log_ratio",)

    def measure(self, signals: Signals) -> dict[str, Stats]:
        minibatch, counts = signals.minibatch, any_valid(signals.minibatch)
        first = signals.clock.first_minibatch & jnp.array(jax.tree.leaves(counts) or [True]).any()
        return {
            "policy/approx_kl": Stats(approx_kl(minibatch), mask=counts, fields=("mean", "std", "max")),
            "policy/first_ratio_error": Stats(ratio_error(minibatch), mask=first, only="max"),
        }


class ClippingFraction(Part):
    needs = ("minibatch.log_ratio", "minibatch.clip_range")

    def measure(self, signals: Signals) -> dict[str, Stats]:
        minibatch = signals.minibatch
        shares = {
            name: masked_mean(name, abs(jnp.expm1(x)) > minibatch.clip_range, minibatch.valid)
            for name, x in log_ratios(minibatch).items()
        }
        return {"losses/clipping_fraction": Stats(shares, mask=any_valid(minibatch))}


class Entropy(Part):
    needs = ("minibatch.entropy",)

    def measure(self, signals: Signals) -> dict[str, Stats]:
        return {"policy/entropy": Stats(mean_entropy(signals.minibatch), mask=any_valid(signals.minibatch))}
