"""The few numbers that each update sends to `diagnosis.watches`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rollscope.callbacks.health.carry import HealthCarry
from rollscope.core.callback import Signals
from rollscope.core.signals.minibatch import (
    approx_kl,
    is_taken,
    mean_entropy,
    ratio_error,
    values_and_targets,
)
from rollscope.core.signals.rollout import Rollout, agent_flags
from rollscope.reducers.kernels import reduce_each, stacked
from rollscope.reducers.norms import norms_of
from rollscope.reducers.tree import Tree, mask_for, named_arrays
from rollscope.reducers.units import idle_shares

Row = dict[str, ArrayLike]

_EARLY_UPDATES, _FADING = 3, 0.7
_WATCHED_STEPS = 256
"""Observations are compared over this many steps, so that images cost little."""


def _rollout(signals: Signals, carry: HealthCarry) -> tuple[HealthCarry, Row]:
    rollout = signals.rollout
    done, cut_short, by_agent = agent_flags(rollout)
    if not done.size:
        return carry, {}
    valid = by_agent.any(axis=-1)
    ended = valid & (done | ~by_agent).all(axis=-1)
    terminations = (ended & ~cut_short.any(axis=-1)).sum(axis=1, keepdims=True)
    reward, first_reward, differs = _rewards(rollout)
    critic = _critic_terms(rollout)
    # Episodes that all end on the same step have the same length.
    ends_alone = ended & (terminations > 0) & (terminations < max(2, valid.shape[1]))
    terms = (valid, reward, reward**2, reward != 0, ended, differs, ends_alone, *critic)
    sums = reduce_each("sum", [term.astype(float) for term in terms])
    steps, total, squares, rewarded, ends, other_rewards, lone_ends, *critic_sums = sums
    latest = stacked([1.0, steps, total, squares, rewarded, ends])
    added = np.array([[1], [_FADING]]) * carry.progress + latest
    is_fixed = np.array([[True], [False]]) & (carry.progress[0, 0] >= _EARLY_UPDATES)
    carry = carry.replace(progress=jnp.where(is_fixed, carry.progress, added))
    row: Row = {"progress": carry.progress, "steps": steps, "length": len(valid), "lone_ends": lone_ends}
    row |= {"first_reward": first_reward, "other_rewards": other_rewards}
    if critic:
        counts, targets, errors = (critic_sums[start::5] for start in (0, 1, 3))
        level = sum((target - error) / n for n, target, error in zip(counts, targets, errors, strict=True))
        carry = carry.replace(first_value=_first(carry.first_value, level))
        row |= {"critic": stacked(critic_sums).reshape(-1, 5), "first_value": carry.first_value}
    if actions := named_arrays(rollout.action).values():
        row["continuous_dimensions"] = max(
            jnp.issubdtype(each.dtype, jnp.floating) * (each.shape[-1] if each.ndim > 2 else 1)
            for each in actions
        )
    row |= _outputs("acting", (rollout.value, rollout.log_prob))
    return carry, row | _observation_changes(rollout, (by_agent & ~done).any(axis=-1))


def _rewards(rollout: Rollout) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Give each step's whole reward, the first term of the first step, and where any term differs from it."""
    terms = named_arrays(rollout.reward, "reward")
    first = next((term.ravel()[0].astype(float) for term in terms.values() if term.size), jnp.zeros(()))
    total, differs = jnp.zeros(()), jnp.zeros((), bool)
    for name, term in terms.items():
        counted = True if rollout.valid is None else mask_for(name, term.shape, rollout.valid)
        within_step = tuple(range(2, term.ndim))
        total += jnp.where(counted, term, 0).astype(float).sum(axis=within_step)
        differs |= ((term != first) & counted).any(axis=within_step)
    return jnp.where(jnp.isfinite(total), total, 0), first, differs


def _critic_terms(rollout: Rollout) -> list[jax.Array]:
    """Give five terms for each agent: 1, the target, its square, the error and its square."""
    if rollout.value is None or rollout.value_target is None:
        return []
    terms = []
    for name, (value, target) in values_and_targets(rollout.value, rollout.value_target).items():
        counted = True if rollout.valid is None else mask_for(name, value.shape, rollout.valid)
        own = (jnp.ones_like(target), target, target**2, target - value, (target - value) ** 2)
        terms += [jnp.where(counted, term, 0) for term in own]
    return terms


def _observation_changes(rollout: Rollout, going: jax.Array) -> Row:
    """Count the steps within an episode in the first envs, and those on which the observation changes."""
    leaves = [leaf for leaf in named_arrays(rollout.obs).values() if leaf.shape[:2] == going.shape]
    if not leaves or len(going) < 2:
        return {}
    first_envs = np.s_[:_WATCHED_STEPS, : max(1, _WATCHED_STEPS // len(going))]
    going = going[first_envs][:-1]
    changes = jnp.zeros_like(going)
    for few in (leaf[first_envs] for leaf in leaves):
        changes |= (few[1:] != few[:-1]).any(axis=tuple(range(2, few.ndim)))
    counts = reduce_each("sum", [going.astype(float), (changes & going).astype(float)])
    return dict(zip(("steps_within", "observation_changes"), counts, strict=True))


def _outputs(name: str, outputs: Tree) -> Row:
    """Give a few of a network's outputs, whose bits show whether it computes in 16."""
    arrays = [array for array in jax.tree.leaves(outputs) if array.size >= 8][:2]
    return {f"{name}/{at}": array.ravel()[:: array.size // 8][:8] for at, array in enumerate(arrays)}


def _minibatch(signals: Signals, carry: HealthCarry) -> tuple[HealthCarry, Row]:
    """Give numbers of which the update's maximum matters. Some are negated, so that it is their minimum."""
    minibatch, is_first = signals.minibatch, signals.clock.first_minibatch
    row = _outputs("learning", minibatch.value)
    if minibatch.log_ratio is not None:
        kl = jnp.stack(list(approx_kl(minibatch).values())).max()
        row["kl"] = jnp.minimum(kl, np.finfo(np.float32).max)  # an overflow is the worst spike
        row["later_kl"] = jnp.where(is_first, jnp.nan, kl)
        row["first_ratio_error"] = jnp.where(is_first, ratio_error(minibatch), jnp.nan)
    if minibatch.entropy is not None:
        entropy = jnp.stack(list(mean_entropy(minibatch).values())).mean()
        carry = carry.replace(first_entropy=_first(carry.first_entropy, entropy))
        row |= {"-entropy": -entropy, "first_entropy": carry.first_entropy}
    if rates := [rate.ravel() for rate in named_arrays(minibatch.learning_rate).values()]:
        taken = is_taken(minibatch)
        rate = jnp.where(True if taken is None else taken, jnp.concatenate(rates), jnp.nan)
        row |= {"rate": rate.max(), "-rate": -rate.min()}
    return carry, row


def _gradients(signals: Signals, carry: HealthCarry) -> tuple[HealthCarry, Row]:
    """Give each array's largest norm among the new steps, or -1 if there is none."""
    gradients = signals.gradients
    fresh = True if gradients.fresh is None else gradients.fresh
    norms = {"grad_norms": gradients.grad, "update_norms": gradients.update}
    return carry, {
        name: jnp.where(fresh, each, -1).max(axis=1) for name, each in norms.items() if each is not None
    }


def _activations(signals: Signals, carry: HealthCarry) -> tuple[HealthCarry, Row]:
    layers = list(signals.activations.hidden.values())
    return carry, {"dormant_and_idle": idle_shares(layers)[::2]} if layers else {}


def _params(signals: Signals, carry: HealthCarry) -> tuple[HealthCarry, Row]:
    return carry, {"weight_norms": norms_of(list(signals.params.values()))} if signals.params else {}


def _first(earlier: jax.Array, value: ArrayLike) -> jax.Array:
    return jnp.where(jnp.isnan(earlier), value, earlier)


ROWS: dict[str, Callable[[Signals, HealthCarry], tuple[HealthCarry, Row]]] = {
    "rollout": _rollout,
    "activations": _activations,
    "minibatch": _minibatch,
    "gradients": _gradients,
    "params": _params,
}
