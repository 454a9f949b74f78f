"""Checks of how far the policy moves, and of how much it still explores."""

import math
from functools import reduce

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.check import Check, Memory, Reading, limit_of, reading_of, saying
from rollscope.core.callback import Signals
from rollscope.core.signals.minibatch import approx_kl, mean_entropy, ratio_error
from rollscope.diagnosis.config import HealthConfig
from rollscope.reducers.tree import Tree, named_arrays


def first_memory(signals: Signals) -> Memory:
    """`action_dimensions` are those of a continuous action: 0 for a discrete one, and -1 for none."""
    actions = named_arrays(signals.rollout.action).values() if signals.rollout else ()
    sizes = [
        jnp.issubdtype(each.dtype, jnp.floating) * (each.shape[-1] if each.ndim > 2 else 1)
        for each in actions
    ]
    outputs = (signals.params, signals.activations, signals.minibatch, _outputs_of(signals))
    floats = [leaf for leaf in jax.tree.leaves(outputs) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return {
        "action_dimensions": jnp.int32(max(sizes, default=-1)),
        "first_entropy": jnp.full((), jnp.nan, float),
        "sixteen_bits": jnp.bool_(any(leaf.dtype.itemsize < 4 for leaf in floats)),
        "policy_is_still": jnp.bool_(False),
    }


def _outputs_of(signals: Signals) -> Tree:
    return signals.rollout and (signals.rollout.value, signals.rollout.log_prob)


def note_precision(signals: Signals, memory: Memory) -> Memory:
    outputs = _outputs_of(signals) or signals.minibatch.value
    rounded = map(_was_rounded, jax.tree.leaves(outputs))
    return {"sixteen_bits": reduce(jnp.logical_or, rounded, memory["sixteen_bits"])}


def _was_rounded(values: jax.Array) -> jax.Array:
    """Whether a few values fit in 16 bits, although they are not round numbers."""
    if values.size < 8 or values.dtype != jnp.float32:
        return jnp.bool_(False)
    bits = jnp.uint32(0)
    for index in range(8):  # one by one, so that it takes no kernel
        bits |= values.ravel()[index * (values.size // 8)].view(jnp.uint32)
    return (bits & 0x1FFF == 0) & (bits & 0x3E000 != 0)


def _first_ratio_error(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    error = ratio_error(signals.minibatch)
    limit = limit_of(config, "max_first_ratio_error", eased_to=0.25, where=memory["sixteen_bits"])
    return reading_of(signals.clock.first_minibatch & (error > limit), error)


def _largest_kl(signals: Signals) -> jax.Array:
    kl = jnp.stack(list(approx_kl(signals.minibatch).values())).max()
    return jnp.minimum(kl, jnp.finfo(kl.dtype).max)  # an overflow is the worst spike


def note_stillness(signals: Signals, memory: Memory) -> Memory:
    """Whether the policy is where it was, although it has had a gradient step."""
    is_still = _largest_kl(signals) < 1e-12
    return {"policy_is_still": jnp.where(signals.clock.first_minibatch, memory["policy_is_still"], is_still)}


def _kl(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    kl = _largest_kl(signals)  # once a policy is sure of itself, a few rare actions make up most of this
    return reading_of(kl > limit_of(config, "max_kl", eased_to=0.5, where=memory["improved"]), kl)


def _mean_entropy(signals: Signals) -> jax.Array:
    return jnp.stack(list(mean_entropy(signals.minibatch).values())).mean()


def note_entropy(signals: Signals, memory: Memory) -> Memory:
    first = memory["first_entropy"]
    return {"first_entropy": jnp.where(jnp.isnan(first), _mean_entropy(signals), first)}


def _entropy(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    entropy, first = _mean_entropy(signals), memory["first_entropy"]
    share, dimensions = config.min_entropy_share, memory["action_dimensions"]
    # A Gaussian's entropy has no floor: it falls by log(share) in each dimension as its spread shrinks.
    gaussian = (dimensions > 0) | (first <= 0)
    floor = jnp.where(gaussian, first + jnp.maximum(dimensions, 1) * math.log(share), first * share)
    return reading_of((entropy < floor) & (dimensions >= 0) & ~memory["improved"], entropy)


FIRST_RATIO_ERROR = Check(
    "first_ratio_error",
    ("minibatch.log_ratio",),
    _first_ratio_error,
    saying(
        "The probability ratio was off by {value:.3g} before any gradient step, so the stored "
        "log-probabilities are not those of the policy being trained. Look for stale log-probabilities, "
        "clipped actions, dropout, or a normaliser that changes between acting and learning."
    ),
)
KL_SPIKE = Check(
    "kl_spike",
    ("minibatch.log_ratio",),
    _kl,
    saying(
        "The approximate KL reached {value:.3g}, so one update moved the policy far from the one that "
        "collected its data. Try a lower learning rate or fewer epochs."
    ),
)
ENTROPY_COLLAPSE = Check(
    "entropy_collapse",
    ("minibatch.entropy", "rollout.action"),
    _entropy,
    saying(
        "The policy's entropy has fallen to {value:.3g}, so it has all but stopped exploring. Unless the "
        "task is solved, try a larger entropy bonus or a lower learning rate."
    ),
)
