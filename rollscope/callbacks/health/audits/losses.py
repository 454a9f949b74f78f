"""Whether each loss is what its samples say that it should be.

A loss may have any weight. So each formula for it is tested by whether loss ÷ formula stays the same from
one minibatch to the next, and each minibatch casts votes.
"""

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.audits.agents import MOST_AGENTS, Samples, samples_by_agent
from rollscope.callbacks.health.audits.audit import (
    PASSED,
    Audit,
    Measure,
    Sums,
    Taken,
    Verdict,
    failed,
    undecided,
)
from rollscope.callbacks.health.audits.products import sums_of
from rollscope.callbacks.health.audits.targets import TARGETS
from rollscope.core.callback import Signals
from rollscope.core.traced.clock import Clock
from rollscope.reducers.kernels import placed

_REMEMBERED = ("clipped", "maximum", "squares", "crossed_squares", "entropy_weight", "entropy")
_STEADY = 1e-3
_LEAST_VOTES = 6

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
            "plain": plain,
            "least": jnp.minimum(plain, clipped),
            "most": jnp.maximum(plain, clipped),
        }
    if value is not None and target is not None and value.size == target.size:
        gap = target - value
        critic = {"value": value, "gap": gap, "value²": value**2, "gap²": gap**2, "value·gap": value * gap}
        if actor and advantage is not None and advantage.size == value.size:
            both = {
                "advantage²": advantage**2,
                "advantage·gap": advantage * gap,
                "advantage·value": advantage * value,
            }
            actor, critic = actor | critic | both, {}
    means: Numbers = {}
    for field, columns in (("log_ratio", actor), ("value", critic)):
        if columns:
            sums = sums_of(count=samples.arrays[field][1], **columns)
            means |= {name: sums[name] / jnp.maximum(sums["count"], 1) for name in columns}
    return means


class _Ballot:
    """One minibatch's votes, and the ratios that it leaves for the next."""

    def __init__(self, memory: jax.Array) -> None:
        self._earlier = {name: memory[index] for index, name in enumerate(_REMEMBERED)}
        self.latest = dict(self._earlier)
        self.votes: Numbers = {}

    def drift(self, name: str, ratio: jax.Array, counts: jax.Array | bool = True) -> jax.Array:
        """By what share the ratio has changed. It is NaN where there is none, which loses every vote."""
        counts &= jnp.isfinite(ratio) & (ratio != 0)
        self.latest[name] = jnp.where(counts, ratio, self._earlier[name])
        return jnp.where(counts & (self._earlier[name] != 0), abs(ratio / self._earlier[name] - 1), jnp.nan)

    def contest(self, name: str, wrong: jax.Array, right: jax.Array) -> None:
        """Among the minibatches in which the right formula drifts, count those in which the wrong one holds."""
        self.votes[f"{name}_contests"] = right > 1e-4
        self.votes[f"{name}_wins"] = (right > 1e-4) & (wrong < jnp.minimum(_STEADY, right / 10))


def _vote_on_actor(ballot: _Ballot, means: Numbers, loss: jax.Array | None, update: jax.Array) -> None:
    agreement = means["plain"] - means["shift"] * means["advantage"]
    moved = abs(agreement) > 1e-5 * means["gain"]
    is_gentle = moved & (means["shift_down"] - means["shift_up"] < 0.02)  # a leap may land anywhere
    ballot.votes |= {"moved": moved, "gentle": is_gentle, "against": is_gentle & (agreement < 0)}
    if loss is None:
        return
    objective, loss_part = means["advantage"] + means["least"], means["advantage"] - means["gain"]
    crossed = means["advantage"] + means["gain"] * means["shift_up"] + loss_part * means["shift_down"]
    right = ballot.drift("clipped", loss / objective, moved)
    # Once there is nothing left to learn, the way that the policy moves no longer shows which sign is meant.
    ballot.votes["flipped"] = (right < _STEADY) & (loss / objective > 0) & (update < 4)
    ballot.contest(
        "maximum", ballot.drift("maximum", loss / (means["advantage"] + means["most"]), moved), right
    )
    # With normalised advantages this formula is near zero, where a ratio would be all rounding.
    ballot.votes["crossed"] = moved & (loss != 0) & (abs(loss + crossed) < 0.01 * abs(loss + objective))


def _vote_on_pairing(ballot: _Ballot, means: Numbers, first: jax.Array) -> None:
    """Before any gradient step, target − value is the raw advantage of the same sample."""

    def covariance(left: str, right: str) -> jax.Array:
        return means[f"{left}²" if left == right else f"{left}·{right}"] - means[left] * means[right]

    spread, with_value = covariance("advantage", "advantage"), covariance("advantage", "value")
    correlation = covariance("advantage", "gap") / jnp.sqrt(spread * covariance("gap", "gap"))
    own_spread = covariance("value", "value") - with_value**2 / spread
    # The weight of the value when the target is fitted to the value and the advantage: 1, if they are paired.
    weight = (
        1 + (covariance("value", "gap") - with_value * covariance("advantage", "gap") / spread) / own_spread
    )
    counts = first & jnp.isfinite(correlation)
    ballot.votes |= {
        "pairings": counts,
        "correlation": jnp.where(counts, correlation, 0),
        "strangers": counts & (own_spread > 1e-4 * means["value²"]) & (abs(weight) < 0.3),
    }


def _vote(samples: Samples, clock: Clock, memory: jax.Array) -> tuple[Numbers, jax.Array]:
    ballot, means, numbers = _Ballot(memory), _means(samples), samples.numbers
    first = clock.first_minibatch
    if "advantage" in means:
        _vote_on_actor(ballot, means, numbers.get("actor"), clock.update)
    if "advantage·gap" in means:
        _vote_on_pairing(ballot, means, first)
    if "gap" in means and "critic" in numbers:
        crossed = means["gap²"] + 2 * (means["value²"] + means["value·gap"])
        crossed -= 2 * means["value"] * (means["value"] + means["gap"])
        right = ballot.drift("squares", numbers["critic"] / means["gap²"])
        ballot.contest("critic", ballot.drift("crossed_squares", numbers["critic"] / crossed), right)
    if "entropy" in numbers:
        entropy = numbers["entropy"]
        ballot.votes |= {"firsts": first, "first_entropy": jnp.where(first, entropy, 0)}
        if "regularization" in numbers:
            weight = numbers["regularization"] / entropy
            change, drift = ballot.drift("entropy", entropy), ballot.drift("entropy_weight", weight)
            # A weight of 1 is the entropy itself, logged under another name.
            is_penalty = (change > 1e-5) & (drift < change / 10) & (weight > 0) & (weight < 0.99)
            ballot.votes |= {
                "entropy_changes": change > 1e-5,
                "penalties": is_penalty,
                "penalty": jnp.where(is_penalty, weight, 0),
            }
    return ballot.votes, placed(dict(enumerate(ballot.latest.values())), len(_REMEMBERED))


def _take(signals: Signals, memory: jax.Array) -> Taken:
    votes = {}
    for row, (agent, samples) in enumerate(samples_by_agent(signals.minibatch).items()):
        votes[agent], latest = _vote(samples, signals.clock, memory[row])
        memory = jnp.where(jnp.arange(MOST_AGENTS)[:, None] == row, latest, memory)
    return Taken({agent: own for agent, own in votes.items() if own}, memory)


def _share(votes: Sums, some: str, of: str, least: float = _LEAST_VOTES) -> float:
    """It is 0 while there are too few votes."""
    return votes[some] / votes[of] if votes.get(some, 0) >= least else 0


def _won(votes: Sums, name: str) -> float:
    return share if (share := _share(votes, f"{name}_wins", f"{name}_contests")) > 0.5 else 0


def _fault_in_pairing(votes: Sums, targets: Sums) -> str:
    if not (products := targets.get("products")) or votes.get("pairings", 0) <= 1:
        return ""
    gap, advantage, one = products.terms("gap", "advantage", "one")
    if products.square(products.fit(gap, advantage, one)[1]) > 0.1 * products.variance(gap):
        return ""  # in the rollout too, the targets are not made of the advantages
    fix = "Flatten and shuffle every array of the batch in the same way."
    if abs(correlation := votes["correlation"] / votes["pairings"]) < 0.25:
        return (
            f"The advantages in the loss belong to other samples: their correlation with target − value is "
            f"{correlation:.2f} before any gradient step, and above 0.95 in the rollout. {fix}"
        )
    if (share := _share(votes, "strangers", "pairings", least=2)) > 0.8:
        return (
            f"The advantages and targets in the loss belong to other samples than the observations: in "
            f"{share:.0%} of the first minibatches, the targets owe nothing to the critic's values. {fix}"
        )
    return ""


def _judge_actor(votes: Sums, targets: Sums) -> Verdict:
    if "moved" not in votes:
        return undecided("log_ratio and advantage differ in size")
    if fault := _fault_in_pairing(votes, targets):
        return failed(fault)
    against = votes["against"] / (votes["gentle"] or 1)
    # A loop that only logs the objective in place of its loss still moves the right way.
    if _share(votes, "flipped", "moved") > 0.5 and (against > 0.3 or not votes["gentle"]):
        return failed(
            f"The actor's loss has the wrong sign: it was the clipped objective itself in {votes['flipped']:.0f} "
            "minibatches, so the optimiser makes good actions rarer. Minimise the negative of the objective."
        )
    if share := _won(votes, "maximum"):
        return failed(
            f"The actor's loss takes the maximum of the clipped and the plain objective, as {share:.0%} of the "
            "clipped minibatches show, so nothing limits a step. Take the minimum, and then negate it."
        )
    if (share := _share(votes, "crossed", "moved")) > 0.5:
        return failed(
            f"The actor's loss pairs every ratio with every advantage in {share:.0%} of the minibatches, as "
            "when shapes (n,) and (n, 1) broadcast to (n, n). Give both the same shape."
        )
    if _share(votes, "against", "gentle", least=11) > 0.95:
        return failed(
            f"In {against:.0%} of the minibatches, actions with higher advantages had become less likely. "
            "Check the sign with which the actor's loss enters the total, and that of the advantages."
        )
    return PASSED if votes["moved"] else undecided("the policy does not move within an update")


def _judge_critic(votes: Sums) -> Verdict:
    if "critic_wins" not in votes:
        return undecided("no loss is named critic")
    if share := _won(votes, "critic"):
        return failed(
            f"The critic's loss follows Var(value) + Var(target) + bias², and not the mean squared error, in "
            f"{share:.0%} of the minibatches. Shapes (n,) and (n, 1) broadcast to (n, n), so the critic "
            "learns only the mean. Squeeze the value's last axis."
        )
    return PASSED


def _judge_entropy(votes: Sums) -> Verdict:
    if "penalties" not in votes:
        return undecided("no loss is named regularization")
    if _share(votes, "penalties", "entropy_changes") > 0.5:
        return failed(
            f"The regularization loss is +{votes['penalty'] / votes['penalties']:.3g} × the entropy, so "
            "minimising it takes exploration away. Subtract the entropy, and log the term as it is added."
        )
    return PASSED


VOTES = Measure("votes", "minibatch", _take, memory=(MOST_AGENTS, len(_REMEMBERED)))
ACTOR_LOSS_MISMATCH = Audit(
    "actor_loss_mismatch", ("minibatch.log_ratio", "minibatch.advantage"), (VOTES, TARGETS), _judge_actor
)
CRITIC_LOSS_MISMATCH = Audit(
    "critic_loss_mismatch",
    ("minibatch.losses", "minibatch.value", "minibatch.value_target"),
    (VOTES,),
    _judge_critic,
)
ENTROPY_SIGN = Audit("entropy_sign", ("minibatch.losses", "minibatch.entropy"), (VOTES,), _judge_entropy)
