"""Checks of the critic, the gradients and the hidden units."""

import re
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.callbacks.health.audits.products import sums_of
from rollscope.callbacks.health.check import Check, Memory, Reading, limit_of, reading_of, saying
from rollscope.core.callback import Signals
from rollscope.core.signals.minibatch import masked_mean, values_and_targets
from rollscope.diagnosis.config import HealthConfig
from rollscope.reducers.units import idle_shares

_NETWORKS = {"all": "", "actor": "actor|policy", "critic": "critic|value"}
_CATCHING_UP = 100
"""Within how many updates a critic's mean must reach that of its targets, at its pace so far."""


def first_memory(signals: Signals) -> Memory:
    return {
        "first_value": jnp.full((), jnp.nan, float),
        "critic_moves": jnp.bool_(False),
        "critic_catches_up": jnp.bool_(False),
        "explained_variance": jnp.ones((), float),
        "critic_is_cut": jnp.bool_(False),
    }


def _ranking(bad: jax.Array, value: jax.Array, scores: jax.Array, names: Iterable[str]) -> Reading:
    """Of one number, and of which name scores highest."""
    return reading_of(bad, value)._replace(evidence=(value, scores), names=tuple(names))


def note_critic(signals: Signals, memory: Memory) -> Memory:
    """The worst agent's explained variance, and whether the values are on their way to their targets."""
    rollout, worst = signals.rollout, jnp.ones((), float)
    level = bias = deviation = jnp.zeros(())
    for name, (value, target) in values_and_targets(rollout.value, rollout.value_target).items():

        def mean(values: jax.Array, name: str = name) -> jax.Array:
            return masked_mean(name, values, rollout.valid)

        spread, unexplained = (mean(jnp.square(x - mean(x))) for x in (target, target - value))
        # Once a task is solved, targets may be nearly constant and leave nothing to explain.
        varied = spread > jnp.square(0.05 * mean(target))
        worst = jnp.minimum(worst, jnp.where(varied, 1 - unexplained / spread, 1))
        level, bias = level + mean(target) - mean(target - value), bias + mean(target - value)
        deviation += jnp.sqrt(spread)
    first = jnp.where(jnp.isnan(memory["first_value"]), level, memory["first_value"])
    pace = (level - first) / jnp.maximum(signals.clock.update, 1)
    return {
        "first_value": first,
        "critic_moves": abs(level - first) > 0.02 * abs(bias),
        "critic_catches_up": (_CATCHING_UP * pace * bias > bias**2) & (abs(bias) > 0.3 * deviation),
        "explained_variance": worst,
    }


def _explained_variance(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    # A critic that learns may lag behind a rising return, or have too few rewards to go by.
    lags = (memory["improved"] | memory["sparse"]) & memory["critic_moves"]
    needs_longer = memory["critic_catches_up"] & ("patience" not in config.model_fields_set)
    is_excused = (lags | needs_longer) & ~memory["critic_is_cut"]
    explained = memory["explained_variance"]
    return reading_of((explained < config.min_explained_variance) & ~is_excused, explained)


def _gradient_norms(signals: Signals) -> jax.Array:
    """Each array's largest among the new steps, or -1 if there is none."""
    grad, fresh = signals.gradients.grad, signals.gradients.fresh
    return (grad if fresh is None else jnp.where(fresh, grad, -1)).max(axis=1)


def _wholly_cut(signals: Signals) -> dict[str, jax.Array]:
    """Whether each network that the arrays' names show gets no gradient at all, and whether `any` array."""
    is_zero, names = _gradient_norms(signals) == 0, signals.gradients.names
    networks = {
        network: np.array([bool(re.search(words, name, re.IGNORECASE)) for name in names])
        for network, words in _NETWORKS.items()
    }
    zeros = sums_of(**{network: is_zero & own for network, own in networks.items()})
    cut = {network: zeros[network] == own.sum() for network, own in networks.items() if own.any()}
    return {**cut, "any": zeros["all"] > 0}


def note_cut_gradients(signals: Signals, memory: Memory) -> Memory:
    """Where names do not say which arrays are the critic's, any may be."""
    cut = _wholly_cut(signals)
    return {"critic_is_cut": cut.get("critic", cut["any"])}


def _largest_gradient(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    norms = _gradient_norms(signals)
    return _ranking(norms.max() > config.max_grad_norm, norms.max(), norms, signals.gradients.names)


def _vanished_gradients(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    """A gradient of exactly zero is that of a frozen layer, as long as the actor and the critic learn."""
    norms = _gradient_norms(signals)
    is_stuck = memory["policy_is_still"] & ~memory["improved"]
    is_stuck |= memory["explained_variance"] < config.min_explained_variance
    for network, is_cut in _wholly_cut(signals).items():
        is_stuck |= is_cut & (network != "any")
    may_have_converged = memory["improved"] & ~is_stuck  # a critic can fit a solved task exactly
    vanished = (norms < config.min_grad_norm) & (
        ((norms > 0) & ~may_have_converged) | ((norms == 0) & is_stuck)
    )
    return _ranking(vanished.mean() >= 0.33, vanished.mean(), vanished, signals.gradients.names)


def _idle_units(signals: Signals, config: HealthConfig, memory: Memory) -> Reading | None:
    if not (hidden := signals.activations.hidden):
        return None
    dormant, _, idle = idle_shares(list(hidden.values()))
    shares = jnp.where(memory["improved"], dormant, idle)  # a solved task's large values saturate a critic
    limit = limit_of(config, "max_idle_share", eased_to=0.9, where=memory["improved"])
    return _ranking(shares.max() >= limit, shares.max(), shares, hidden)


CRITIC_EXPLAINS_NOTHING = Check(
    "critic_explains_nothing",
    ("rollout.value", "rollout.value_target"),
    _explained_variance,
    saying(
        "The critic has explained next to none of the variance of its targets for {patience} updates "
        "({value:.3g} now), so advantages are mostly noise. Check that it gets gradients and sees enough "
        "of the state, and try scaling the rewards."
    ),
    wait="patience",
)
EXPLODING_GRADIENTS = Check(
    "exploding_gradients",
    ("gradients",),
    _largest_gradient,
    saying(
        "The gradient of {name} had a norm of {value:.3g}, which swamps the optimiser's statistics or, "
        "once clipped, every other gradient. Try scaling the rewards and observations, or a lower "
        "learning rate."
    ),
)
VANISHING_GRADIENTS = Check(
    "vanishing_gradients",
    ("gradients",),
    _vanished_gradients,
    saying(
        "{value:.0%} of the parameter arrays, {name} among them, have had next to no gradient for "
        "{patience} updates, so they do not learn. Look for a stop_gradient, saturated units or a loss "
        "weight of zero."
    ),
    wait="patience",
)
DORMANT_UNITS = Check(
    "dormant_units",
    ("activations",),
    _idle_units,
    saying(
        "{value:.0%} of the units of {name} were dormant or saturated, after {patience} updates like it, "
        "so the network has lost most of that layer. Try a lower learning rate, layer normalisation or "
        "scaled inputs."
    ),
    wait="patience",
)
