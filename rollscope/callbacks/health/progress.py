"""Whether the policy has got better, as far as rewards and episode ends show without whole returns.

A policy that has solved its task has little entropy left, and a critic may lag behind one that improves.
Neither is a fault.
"""

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.audits.products import sums_of
from rollscope.callbacks.health.check import Memory
from rollscope.core.callback import Signals
from rollscope.core.signals.rollout import agent_flags
from rollscope.reducers.kernels import stacked
from rollscope.reducers.tree import mask_for, named_arrays

_EARLY_UPDATES = 3
_KEPT = 0.7
_SURE = 4
"""Standard errors."""


def first_memory(signals: Signals) -> Memory:
    """`progress` has the sums of the first updates, and fading ones of the latest."""
    return {"progress": jnp.zeros((2, 6), float), "improved": jnp.bool_(False), "sparse": jnp.bool_(False)}


def note_progress(signals: Signals, memory: Memory) -> Memory:
    rollout = signals.rollout
    done, _, valid = agent_flags(rollout)
    reward = jnp.zeros(done.shape[:2], float)
    for name, leaf in named_arrays(rollout.reward, "reward").items():
        counted = (
            leaf if rollout.valid is None else jnp.where(mask_for(name, leaf.shape, rollout.valid), leaf, 0)
        )
        reward += counted.astype(float).sum(axis=tuple(range(2, leaf.ndim)))
    reward = jnp.where(jnp.isfinite(reward), reward, 0)
    sums = sums_of(
        steps=valid.any(axis=-1),
        reward=reward,
        square=reward**2,
        rewarded=reward != 0,
        ends=valid.any(axis=-1) & (done | ~valid).all(axis=-1),
    )
    progress = memory["progress"]
    added = jnp.array([[1], [_KEPT]]) * progress + stacked([1.0, *sums.values()])
    is_fixed = jnp.array([[True], [False]]) & (progress[0, 0] >= _EARLY_UPDATES)
    progress = jnp.where(is_fixed, progress, added)
    return {"progress": progress, "improved": _has_improved(progress), "sparse": _rewarded(progress) < 0.02}


def _has_improved(progress: jax.Array) -> jax.Array:
    """Steps earn clearly more than at first, or there are clearly more of those that earn."""
    _, steps, reward, square, _, ends = progress.T
    rate, ending = reward / steps, ends / steps
    rate_error = jnp.sqrt((jnp.maximum(square / steps - rate**2, 0) / steps).sum())
    ending_error = jnp.sqrt((ends / steps**2).sum())
    earns_more = rate[1] - rate[0] > _SURE * rate_error + 0.1 * abs(rate[0])
    lasts_better = jnp.sign(rate[1]) * (ending[0] - ending[1]) > _SURE * ending_error
    # With a reward only at the end, longer episodes earn no more.
    return earns_more | (lasts_better & (_rewarded(progress) > 0.5) & (rate[0] * rate[1] > 0))


def _rewarded(progress: jax.Array) -> jax.Array:
    """The share of the latest steps that have any reward."""
    return progress[1, 4] / progress[1, 1]
