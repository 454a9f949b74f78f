"""Every check, with the words of its alarm."""

import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.check import Check, Finding, Memory, Reading
from rollscope.callbacks.health.config import HealthConfig
from rollscope.callbacks.health.nonfinite import NONFINITE
from rollscope.core.callback import Signals
from rollscope.core.signals.minibatch import (
    approx_kl,
    masked_mean,
    mean_entropy,
    ratio_error,
    values_and_targets,
)
from rollscope.reducers.tree import named_arrays
from rollscope.reducers.units import idle_shares


def _reading(bad: jax.Array, value: jax.Array) -> Reading:
    """Of one number. NaN has an alarm of its own, which names the cause."""
    return Reading(bad & jnp.isfinite(value), (value,))


def _ranking(bad: jax.Array, value: jax.Array, scores: jax.Array, names: Iterable[str]) -> Reading:
    """Of one number, and of which name scores highest."""
    return _reading(bad, value)._replace(evidence=(value, scores), names=tuple(names))


def _saying(message: str) -> Callable[[Sequence[Finding], HealthConfig], str]:
    def explain(findings: Sequence[Finding], config: HealthConfig) -> str:
        ((_, (value, *scores), names),) = findings
        name = max(zip(names, scores, strict=False), key=lambda pair: pair[1], default=("",))[0]
        return message.format(value=value, name=name, patience=config.patience)

    return explain


def _first_ratio_error(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    error = ratio_error(signals.minibatch)
    return _reading(signals.clock.first_minibatch & (error > config.max_first_ratio_error), error)


def _kl(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    kl = jnp.stack(list(approx_kl(signals.minibatch).values())).max()
    kl = jnp.minimum(kl, jnp.finfo(kl.dtype).max)  # an overflow is the worst spike
    return _reading(kl > config.max_kl, kl)


def _remember_actions(signals: Signals, memory: Memory) -> Memory:
    """`dimensions` counts those of a continuous action. It is 0 for a discrete one, and -1 for none."""
    memory = memory or {"first": jnp.full((), jnp.nan, float), "dimensions": jnp.int32(-1)}
    actions = named_arrays(signals.rollout.action).values() if signals.rollout else ()
    sizes = [
        jnp.issubdtype(each.dtype, jnp.floating) * (each.shape[-1] if each.ndim > 2 else 1)
        for each in actions
    ]
    return {**memory, "dimensions": jnp.full_like(memory["dimensions"], max(sizes))} if sizes else memory


def _entropy(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    entropy = jnp.stack(list(mean_entropy(signals.minibatch).values())).mean()
    first = jnp.where(jnp.isnan(memory["first"]), entropy, memory["first"])
    share, dimensions = config.min_entropy_share, memory["dimensions"]
    # A Gaussian's entropy has no floor: it falls by log(share) in each dimension as its spread shrinks.
    gaussian = (dimensions > 0) | (first <= 0)
    floor = jnp.where(gaussian, first + jnp.maximum(dimensions, 1) * math.log(share), first * share)
    return _reading((entropy < floor) & (dimensions >= 0), entropy)._replace(
        memory={**memory, "first": first}
    )


def _explained_variance(signals: Signals, config: HealthConfig, memory: Memory) -> Reading | None:
    rollout, worst = signals.rollout, jnp.ones((), float)
    if rollout.value_target is None:
        return None
    for name, (value, target) in values_and_targets(rollout.value, rollout.value_target).items():

        def mean(values: jax.Array, name: str = name) -> jax.Array:
            return masked_mean(name, values, rollout.valid)

        spread, unexplained = (mean(jnp.square(x - mean(x))) for x in (target, target - value))
        # Once a task is solved, targets may be nearly constant and leave nothing to explain.
        varied = spread > jnp.square(0.05 * mean(target))
        worst = jnp.minimum(worst, jnp.where(varied, 1 - unexplained / spread, 1))
    return _reading(worst < config.min_explained_variance, worst)


def _fresh_norms(signals: Signals) -> jax.Array:
    """Each array's largest gradient norm among the new steps."""
    grad, fresh = signals.gradients.grad, signals.gradients.fresh
    return (grad if fresh is None else jnp.where(fresh, grad, -1)).max(axis=1)


def _largest_gradient(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    norms = _fresh_norms(signals)
    return _ranking(norms.max() > config.max_grad_norm, norms.max(), norms, signals.gradients.names)


def _vanished_gradients(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    norms = _fresh_norms(signals)
    vanished = (norms >= 0) & (norms < config.min_grad_norm)
    return _ranking(vanished.mean() >= 0.33, vanished.mean(), vanished, signals.gradients.names)


def _idle_units(signals: Signals, config: HealthConfig, memory: Memory) -> Reading | None:
    if not (hidden := signals.activations.hidden):
        return None
    shares = idle_shares(list(hidden.values()))[2]
    return _ranking(shares.max() >= config.max_idle_share, shares.max(), shares, hidden)


# Checkpoints know a check by its place here, so new ones go at the end.
CATALOGUE = (
    NONFINITE,
    Check(
        "first_ratio_error",
        ("minibatch.log_ratio",),
        _first_ratio_error,
        _saying(
            "The probability ratio was off by {value:.3g} before any gradient step, so the stored "
            "log-probabilities are not those of the policy being trained. Look for stale log-probabilities, "
            "clipped actions, dropout, or a normaliser that changes between acting and learning."
        ),
    ),
    Check(
        "kl_spike",
        ("minibatch.log_ratio",),
        _kl,
        _saying(
            "The approximate KL reached {value:.3g}, so one update moved the policy far from the one that "
            "collected its data. Try a lower learning rate or fewer epochs."
        ),
    ),
    Check(
        "entropy_collapse",
        ("minibatch.entropy", "rollout.action"),
        _entropy,
        _saying(
            "The policy's entropy has fallen to {value:.3g}, so it has all but stopped exploring. Unless the "
            "task is solved, try a larger entropy bonus or a lower learning rate."
        ),
        remember=_remember_actions,
    ),
    Check(
        "critic_explains_nothing",
        ("rollout.value", "rollout.value_target"),
        _explained_variance,
        _saying(
            "The critic has explained next to none of the variance of its targets for {patience} updates "
            "({value:.3g} now), so advantages are mostly noise. Check that it gets gradients and sees enough "
            "of the state, and try scaling the rewards."
        ),
        patient=True,
    ),
    Check(
        "exploding_gradients",
        ("gradients",),
        _largest_gradient,
        _saying(
            "The gradient of {name} had a norm of {value:.3g}, which swamps the optimiser's statistics or, "
            "once clipped, every other gradient. Try scaling the rewards and observations, or a lower "
            "learning rate."
        ),
    ),
    Check(
        "vanishing_gradients",
        ("gradients",),
        _vanished_gradients,
        _saying(
            "{value:.0%} of the parameter arrays, {name} among them, have had next to no gradient for "
            "{patience} updates, so they do not learn. Look for a stop_gradient, saturated units or a loss "
            "weight of zero."
        ),
        patient=True,
    ),
    Check(
        "dormant_units",
        ("activations",),
        _idle_units,
        _saying(
            "{value:.0%} of the units of {name} were dormant or saturated, after {patience} updates like it, "
            "so the network has lost most of that layer. Try a lower learning rate, layer normalisation or "
            "scaled inputs."
        ),
        patient=True,
    ),
)
