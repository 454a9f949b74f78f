"""The alarms that watch one number each."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from rollscope.callbacks.actor import approx_kl, masked_mean, mean_entropy, ratio_error
from rollscope.callbacks.health.check import Latch, Reading, Threshold
from rollscope.core.callback import Signals
from rollscope.core.signals import paired
from rollscope.reducers.tree import named_arrays
from rollscope.reducers.units import idle_shares


class FirstRatioError(Threshold):
    alarm, needs = "first_ratio_error", ("minibatch.log_ratio",)
    message = (
        "The probability ratio was off by {value:.3g} before any gradient step, so the stored "
        "log-probabilities are not those of the policy being trained. Look for stale log-probabilities, "
        "clipped actions, dropout, or a normaliser that changes between acting and learning."
    )

    def read(self, signals: Signals, memory: Any) -> Reading:
        error = ratio_error(signals.minibatch)
        return Reading(signals.clock.first_minibatch & (error > self.config.max_first_ratio_error), error)


class KlSpike(Threshold):
    alarm, needs = "kl_spike", ("minibatch.log_ratio",)
    message = (
        "The approximate KL reached {value:.3g}, so one update moved the policy far from the one that "
        "collected its data. Try a lower learning rate or fewer epochs."
    )

    def read(self, signals: Signals, memory: Any) -> Reading:
        kl = jnp.stack(list(approx_kl(signals.minibatch).values())).max()
        kl = jnp.minimum(kl, jnp.finfo(kl.dtype).max)  # an overflow is the worst spike
        return Reading(kl > self.config.max_kl, kl)


class EntropyCollapse(Threshold):
    alarm, needs = "entropy_collapse", ("minibatch.entropy", "rollout.action")
    message = (
        "The policy's entropy has fallen to {value:.3g}, so it has all but stopped exploring. Unless the "
        "task is solved, try a larger entropy bonus or a lower learning rate."
    )

    def first_memory(self, signals: Signals) -> dict[str, Any]:
        actions = named_arrays(signals.rollout.action).values()
        continuous = [action for action in actions if jnp.issubdtype(action.dtype, jnp.floating)]
        dimensions = max((action.shape[-1] if action.ndim > 2 else 1 for action in continuous), default=0)
        return {"first": jnp.nan, "dimensions": dimensions}

    def observe(self, latch: Latch, signals: Signals) -> tuple[Latch, dict[str, Any]]:
        # Actions are needed only at `init`, to tell discrete from continuous.
        return super().observe(latch, signals) if signals.minibatch else (latch, {})

    def read(self, signals: Signals, memory: Any) -> Reading:
        entropy = jnp.stack(list(mean_entropy(signals.minibatch).values())).mean()
        first, share = (
            jnp.where(jnp.isnan(memory["first"]), entropy, memory["first"]),
            self.config.min_entropy_share,
        )
        # A Gaussian's entropy has no floor: it falls by log(share) in each dimension as its spread shrinks.
        gaussian = (memory["dimensions"] > 0) | (first <= 0)
        floor = jnp.where(
            gaussian, first + jnp.maximum(memory["dimensions"], 1) * math.log(share), first * share
        )
        return Reading(entropy < floor, entropy, memory={**memory, "first": first})


class CriticExplainsNothing(Threshold):
    alarm, needs, patient = "critic_explains_nothing", ("rollout.value", "rollout.value_target"), True
    message = (
        "The critic has explained next to none of the variance of its targets for {config.patience} updates "
        "({value:.3g} now), so advantages are mostly noise. Check that it gets gradients and sees enough of "
        "the state, and try scaling the rewards."
    )

    def read(self, signals: Signals, memory: Any) -> Reading:
        rollout, worst = signals.rollout, jnp.ones((), float)
        for name, (value, target) in paired(
            rollout.value, rollout.value_target, "`value` and `value_target`"
        ).items():

            def mean(values: jax.Array, name: str = name) -> jax.Array:
                return masked_mean(name, values, rollout.valid)

            spread, unexplained = (mean(jnp.square(x - mean(x))) for x in (target, target - value))
            # Once a task is solved, targets may be nearly constant and leave nothing to explain.
            varied = spread > jnp.square(0.05 * mean(target))
            worst = jnp.minimum(worst, jnp.where(varied, 1 - unexplained / spread, 1))
        return Reading(worst < self.config.min_explained_variance, worst)


def _fresh_norms(signals: Signals) -> jax.Array:
    """Each array's largest gradient norm among the new steps."""
    gradients = signals.gradients
    return (
        gradients.grad if gradients.fresh is None else jnp.where(gradients.fresh, gradients.grad, -1)
    ).max(axis=1)


class ExplodingGradients(Threshold):
    alarm, needs = "exploding_gradients", ("gradients",)
    message = (
        "The gradient of {name} had a norm of {value:.3g}, which swamps the optimiser's statistics or, once "
        "clipped, every other gradient. Try scaling the rewards and observations, or a lower learning rate."
    )

    def read(self, signals: Signals, memory: Any) -> Reading:
        norms = _fresh_norms(signals)
        return Reading(
            norms.max() > self.config.max_grad_norm, norms.max(), norms.argmax(), signals.gradients.names
        )


class VanishingGradients(Threshold):
    alarm, needs, patient = "vanishing_gradients", ("gradients",), True
    message = (
        "{value:.0%} of the parameter arrays, {name} among them, have had next to no gradient for "
        "{config.patience} updates, so they do not learn. Look for a stop_gradient, saturated units or a "
        "loss weight of zero."
    )

    def read(self, signals: Signals, memory: Any) -> Reading:
        norms = _fresh_norms(signals)
        vanished = (norms >= 0) & (norms < self.config.min_grad_norm)
        return Reading(vanished.mean() >= 0.33, vanished.mean(), vanished.argmax(), signals.gradients.names)


class DormantUnits(Threshold):
    alarm, needs, patient = "dormant_units", ("activations",), True
    message = (
        "{value:.0%} of the units of {name} were dormant or saturated, after {config.patience} updates like "
        "it, so the network has lost most of that layer. Try a lower learning rate, layer normalisation or "
        "scaled inputs."
    )

    def read(self, signals: Signals, memory: Any) -> Reading:
        hidden = signals.activations.hidden
        shares = idle_shares(list(hidden.values()))[2] if hidden else jnp.zeros(1)
        return Reading(
            shares.max() >= self.config.max_idle_share, shares.max(), shares.argmax(), (*hidden, "")
        )
