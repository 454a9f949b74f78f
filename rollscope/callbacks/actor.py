"""How far each gradient step has moved the policy, and how random it still is."""

from typing import Any

import jax
import jax.numpy as jnp

from rollscope.core.callback import Callback, Signals
from rollscope.core.signals import Minibatch
from rollscope.reducers.stats import Stats
from rollscope.reducers.tree import mask_for, named_arrays


def masked_mean(name: str, values: jax.Array, valid: Any) -> jax.Array:
    """Over the samples of a minibatch. A single number is a mean already."""
    if valid is None or values.ndim == 0:
        return values.astype(float).mean()
    return values.astype(float).mean(where=mask_for(name, values, valid))


def log_ratios(minibatch: Minibatch) -> dict[str, jax.Array]:
    return {name: leaf.astype(float) for name, leaf in named_arrays(minibatch.log_ratio).items()}


def approx_kl(minibatch: Minibatch) -> dict[str, jax.Array]:
    """mean(expm1(l) - l), by its series near zero, where the subtraction would cancel."""

    def divergence(x: jax.Array) -> jax.Array:
        return jnp.where(abs(x) < 0.03, x * x * (1 / 2 + x * (1 / 6 + x / 24)), jnp.expm1(x) - x)

    return {
        name: masked_mean(name, divergence(x), minibatch.valid) for name, x in log_ratios(minibatch).items()
    }


def ratio_error(minibatch: Minibatch) -> jax.Array:
    """The largest abs(r - 1)."""
    errors = []
    for name, x in log_ratios(minibatch).items():
        counted = True if minibatch.valid is None else mask_for(name, x, minibatch.valid)
        errors.append(jnp.where(counted, abs(jnp.expm1(x)), 0).max())
    return jnp.stack(errors).max()


def mean_entropy(minibatch: Minibatch) -> dict[str, jax.Array]:
    return {
        name: masked_mean(name, x, minibatch.valid) for name, x in named_arrays(minibatch.entropy).items()
    }


class PolicyShift(Callback):
    needs = ("minibatch.log_ratio",)

    def measure(self, signals: Signals) -> dict[str, Any]:
        minibatch, first = signals.minibatch, signals.clock.first_minibatch
        return {
            "policy/approx_kl": Stats(approx_kl(minibatch), fields=("mean", "std", "max")),
            "policy/first_ratio_error": Stats(ratio_error(minibatch), mask=first, only="max"),
        }


class ClippingFraction(Callback):
    needs = ("minibatch.log_ratio", "minibatch.clip_range")

    def measure(self, signals: Signals) -> dict[str, Any]:
        minibatch = signals.minibatch
        clipped = {
            name: abs(jnp.expm1(x)) > minibatch.clip_range for name, x in log_ratios(minibatch).items()
        }
        shares = {name: masked_mean(name, flags, minibatch.valid) for name, flags in clipped.items()}
        return {"losses/clipping_fraction": shares}


class Entropy(Callback):
    needs = ("minibatch.entropy",)

    def measure(self, signals: Signals) -> dict[str, Any]:
        return {"policy/entropy": mean_entropy(signals.minibatch)}
