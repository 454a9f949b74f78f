"""Each minibatch's votes on what its losses are made of.

A loss may have any weight. So each formula for it is tested by whether loss ÷ formula stays the same from
one minibatch to the next.
"""

from functools import partial

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.audits.agents import MOST_AGENTS, Samples, samples_by_agent
from rollscope.callbacks.health.audits.audit import (
    Measure,
    Taken,
)
from rollscope.callbacks.health.audits.products import sums_of
from rollscope.core.callback import Signals
from rollscope.core.traced.clock import Clock
from rollscope.reducers.kernels import placed

_RATIOS = ("least", "most", "squares", "crossed", "weight", "entropy")
_STEADY = 1e-3

Numbers = dict[str, jax.Array]


def _means(samples: Samples) -> Numbers:
    """All that the formulas need. Those over the same samples share a kernel."""
    arrays = {field: array for field, (array, _) in samples.arrays.items()}
    actor, critic = {}, {}
    log_ratio, advantage, value, target = map(arrays.get, ("log_ratio", "advantage", "value", "value_target"))
    if log_ratio is not None and advantage is not None and log_ratio.size == advantage.size:
        shift, limit = jnp.expm1(log_ratio), samples.numbers.get("clip_range", jnp.inf)
        plain, clipped = shift * advantage, jnp.clip(shift, -limit, limit) * advantage
        actor = {
            "advantage": advantage,
            "gain": jnp.maximum(advantage, 0),
            "shift_up": jnp.minimum(shift, limit),
            "shift_down": jnp.maximum(shift, -limit),
            "shift": shift,
            "advantage²": advantage**2,
            "shift²": shift**2,
            "shift·advantage": plain,
            "least": jnp.minimum(plain, clipped),
            "most": jnp.maximum(plain, clipped),
        }
    if value is not None and target is not None and value.size == target.size:
        gap = target - value
        critic = {"value": value, "gap": gap, "value²": value**2, "gap²": gap**2, "value·gap": value * gap}
        if actor and advantage is not None and advantage.size == value.size:
            both = {
                "advantage·gap": advantage * gap,
                "advantage·value": advantage * value,
            }
            actor, critic = actor | critic | both, {}
    means: Numbers = {}
    for field, columns in (("log_ratio", actor), ("value", critic)):
        if columns:
            sums = sums_of(count=samples.arrays[field][1], **columns)
            share = 1 / jnp.maximum(sums["count"], 1)  # each division would be a kernel
            means = {"1/n": share, **means} | {name: share * sums[name] for name in columns}
    return means


def _fractions(means: Numbers, numbers: Numbers) -> dict[str, tuple[jax.Array, jax.Array]]:
    """Each loss over each formula for it, and the entropy itself. A numerator of zero sits this one out."""
    fractions: dict[str, tuple[jax.Array, jax.Array]] = {}
    if "advantage" in means and "actor" in numbers:
        loss = jnp.where(_has_moved(means), numbers["actor"], 0)
        fractions |= {pick: (loss, means["advantage"] + means[pick]) for pick in ("least", "most")}
    if "gap" in means and "critic" in numbers:
        crossed = means["gap²"] + 2 * (
            _covariance(means, "value", "value") + _covariance(means, "value", "gap")
        )
        fractions |= {"squares": (numbers["critic"], means["gap²"]), "crossed": (numbers["critic"], crossed)}
    if "entropy" in numbers and "regularization" in numbers:
        entropy = numbers["entropy"]
        fractions |= {"weight": (numbers["regularization"], entropy), "entropy": (entropy, jnp.ones(()))}
    return fractions


def _covariance(means: Numbers, left: str, right: str) -> jax.Array:
    return means[f"{left}²" if left == right else f"{left}·{right}"] - means[left] * means[right]


def _has_moved(means: Numbers) -> jax.Array:
    return abs(_covariance(means, "shift", "advantage")) > 1e-5 * means["gain"]


def _contest(name: str, wrong: jax.Array, right: jax.Array) -> Numbers:
    """Of the minibatches in which the right formula drifts, count those in which the wrong one holds."""
    holds = wrong < jnp.minimum(_STEADY, 0.1 * right)
    return {f"{name}_contests": right > 1e-4, f"{name}_wins": (right > 1e-4) & holds}


def _votes_on_direction(means: Numbers) -> Numbers:
    """A right gradient step correlates the ratio with the advantage."""
    agreement, moved = _covariance(means, "shift", "advantage"), _has_moved(means)
    chance = (
        _covariance(means, "shift", "shift") * _covariance(means, "advantage", "advantage") * means["1/n"]
    )
    is_gentle = moved & (means["shift_down"] - means["shift_up"] < 0.05)  # a leap may land anywhere
    is_clear = is_gentle & (agreement**2 > 4 * chance)
    return {
        "moved": moved,
        "gentle": is_gentle,
        "against": is_gentle & (agreement < 0),
        "clear": is_clear,
        "clearly_against": is_clear & (agreement < 0),
    }


def _votes_on_actor(means: Numbers, loss: jax.Array, drifts: Numbers, update: jax.Array) -> Numbers:
    objective, setback = means["advantage"] + means["least"], means["advantage"] - means["gain"]
    crossed = means["advantage"] + means["gain"] * means["shift_up"] + setback * means["shift_down"]
    return {
        **_contest("maximum", drifts["most"], drifts["least"]),
        # Once there is nothing left to learn, the way that the policy moves cannot show which sign is meant.
        "flipped": (drifts["least"] < _STEADY) & (loss * objective > 0) & (update < 4),
        # With normalised advantages this formula is near zero, where a ratio would be all rounding.
        "crossed": _has_moved(means) & (loss != 0) & (abs(loss + crossed) < 0.01 * abs(loss + objective)),
    }


def _votes_on_pairing(means: Numbers, first: jax.Array) -> Numbers:
    """Before any gradient step, target − value is the raw advantage of the same sample."""
    covariance = partial(_covariance, means)
    spread, with_value, with_gap = (covariance("advantage", each) for each in ("advantage", "value", "gap"))
    counts = first & (spread * covariance("gap", "gap") > 0)
    # Fit the target to the value and the advantage. The value's weight, `shared / own`, should be 1.
    own = spread * covariance("value", "value") - with_value**2
    shared = own + spread * covariance("value", "gap") - with_value * with_gap
    return {
        "pairings": counts,
        "stray_advantages": counts & (with_gap**2 < 0.25 * spread * covariance("gap", "gap")),
        "stray_targets": counts & (own > 1e-4 * spread * means["value²"]) & (abs(shared) < 0.3 * own),
    }


def _votes_on_entropy(weight: jax.Array, drifts: Numbers) -> Numbers:
    """A weight of 1 is the entropy itself, logged under another name."""
    changes = drifts["entropy"] > 1e-5
    is_penalty = changes & (drifts["weight"] < 0.1 * drifts["entropy"]) & (weight > 0) & (weight < 0.99)
    return {"entropy_changes": changes, "penalties": is_penalty, "penalty": jnp.where(is_penalty, weight, 0)}


def _vote(samples: Samples, clock: Clock, earlier: jax.Array) -> tuple[Numbers, jax.Array]:
    """One minibatch's votes, and the ratios that it leaves for the next."""
    means, numbers, first = _means(samples), samples.numbers, clock.first_minibatch
    fractions = {_RATIOS.index(name): pair for name, pair in _fractions(means, numbers).items()}
    tops, bottoms = (
        placed({at: pair[side] for at, pair in fractions.items()}, len(_RATIOS)) for side in (0, 1)
    )
    ratios = tops / bottoms
    counts = jnp.isfinite(ratios) & (ratios != 0)
    # Where there is no ratio to compare, the drift is NaN, which loses every vote.
    changes = jnp.where(counts & (earlier != 0), ratios - earlier, jnp.nan) / earlier
    drifts = {_RATIOS[at]: abs(changes[at]) for at in fractions}
    votes: Numbers = {}
    if "advantage" in means:
        votes |= _votes_on_direction(means)
    if "least" in drifts:
        votes |= _votes_on_actor(means, numbers["actor"], drifts, clock.update)
    if "advantage·gap" in means:
        votes |= _votes_on_pairing(means, first)
    if "squares" in drifts:
        votes |= _contest("critic", drifts["crossed"], drifts["squares"])
    if "weight" in drifts:
        votes |= _votes_on_entropy(ratios[_RATIOS.index("weight")], drifts)
    if "entropy" in numbers:
        votes |= {"firsts": first, "first_entropy": jnp.where(first, numbers["entropy"], 0)}
    return votes, jnp.where(counts, ratios, earlier)


def _take(signals: Signals, memory: jax.Array) -> Taken:
    votes = {}
    for row, (agent, samples) in enumerate(samples_by_agent(signals.minibatch).items()):
        votes[agent], latest = _vote(samples, signals.clock, memory[row])
        memory = jnp.where(jnp.arange(MOST_AGENTS)[:, None] == row, latest, memory)
    return Taken({agent: own for agent, own in votes.items() if own}, memory)


VOTES = Measure("votes", "minibatch", _take, memory=(MOST_AGENTS, len(_RATIOS)))
