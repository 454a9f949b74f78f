"""Whether advantages follow the recursion of GAE, and if not, which other one.

With a prime for the next step, a right loop has A + V = c·r + γ·V′ + γλ·A′ within an episode, and drops the
last two terms where it terminates. A fit within episodes gives c, γ and λ, and the ends are tested with them.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.audits.agents import Steps, first_envs, for_each_agent, shifted
from rollscope.callbacks.health.audits.audit import PASSED, Audit, Measure, Sums, Verdict, failed, undecided
from rollscope.callbacks.health.audits.products import Products, Term
from rollscope.callbacks.health.audits.targets import raw_advantage

_BETTER = 100
"""How many times smaller a wrong hypothesis' squared error must be than the right one's."""
_LEAST_STEPS, _LEAST_ENDS = 30, 3
_SHOWN_WITHIN = 0.002


def _take(steps: Steps) -> Sums | None:
    length = len(steps.valid)
    if steps.value is None or length < 3 or (whole := raw_advantage(steps)) is None:
        return None
    value, advantage, steps = first_envs((steps.value, whole, steps), 2048)
    reward, valid = steps.reward, steps.valid

    def following(array: jax.Array, axis: int = 0) -> jax.Array:
        return shifted(array, 1, axis)

    done, time = steps.terminated | steps.truncated, jnp.arange(length)[:, None]
    going = valid & ~done
    continues = going & following(valid)
    inside = continues & following(going) & shifted(going, -1)
    if valid.shape[1] > 1:
        inside &= following(valid, axis=1)
    # Neighbours are given as differences, which float32 sums keep far better.
    columns = {
        "advantage": advantage,
        "value": value,
        "reward": reward,
        "next_advantage": following(advantage) - advantage,
        "next_value": following(value) - value,
    }
    rivals = {
        "next_reward": following(reward) - reward,
        "last_reward": shifted(reward, -1) - reward,
        "last_value": shifted(value, -1) - value,
        "last_advantage": shifted(advantage, -1) - advantage,
        "side_value": following(value, axis=1) - value,
        "side_advantage": following(advantage, axis=1) - advantage,
    }
    edges = {
        "terminated": valid & steps.terminated & (time < length - 1),
        "truncated": valid & steps.truncated & (time < length - 1),
        "time_limit": valid & steps.truncated,
        "after_end": continues & shifted(done, -1),
        "before_end": continues & following(done),
        "last": going & (time == length - 1),
    }
    return {"inside": Products.of(inside, **columns, **rivals), **Products.by_group(edges, **columns)}


class _Terms(NamedTuple):
    advantage: Term
    value: Term
    reward: Term
    next_value: Term
    next_advantage: Term

    @classmethod
    def of(cls, products: Products) -> "_Terms":
        advantage, value, reward = products.terms("advantage", "value", "reward")
        value_step, advantage_step = products.terms("next_value", "next_advantage")
        return cls(advantage, value, reward, value + value_step, advantage + advantage_step)


class _Recursion(NamedTuple):
    """The best right recursion within episodes. `noise` is its mean squared error there."""

    scale: float
    gamma: float
    decay: float
    noise: float
    residual: Term

    @classmethod
    def within(cls, inside: Products) -> "_Recursion":
        advantage, value, reward, next_value, next_advantage = _Terms.of(inside)
        # Solved for γ − 1, so that where the data leave γ open it comes out near 1.
        (scale, shortfall, decay), residual = inside.fit(
            advantage + value - next_value, reward, next_value, next_advantage
        )
        return cls(scale, 1 + shortfall, decay, inside.square(residual), residual)


class _Edge:
    """Steps of one kind, and the mean squared error there of each way to go on from them."""

    def __init__(self, products: Products, inside: Products) -> None:
        recursion = _Recursion.within(inside)
        advantage, value, reward, next_value, next_advantage = _Terms.of(products)
        future, trace = advantage + value - recursion.scale * reward, recursion.decay * next_advantage
        self._products, self._noise = products, recursion.noise
        self._residuals = {
            "nothing": future,
            "final": future - recursion.gamma * value,  # the final state's value is not given, but is near
            "next": future - recursion.gamma * next_value,
            "trace": future - trace,
            "both": future - recursion.gamma * next_value - trace,
        }
        rises = (each.square(*each.terms("next_value")) for each in (products, inside))
        # Under next-step autoreset the next value is the final state's, and it is right to use it.
        self.resets = next(rises) > 4 * next(rises)

    def fits(self, wrong: str, *rights: str) -> str:
        """The evidence in words, if the wrong way fits closely and no right one does."""
        products, residual = self._products, self._residuals[wrong]
        error, right = products.square(residual), min(products.square(self._residuals[way]) for way in rights)
        is_close = error <= 10 * (self._noise + products.rounding(residual))
        return _errors(error, right) if products.count >= _LEAST_ENDS and is_close else ""

    @property
    def ways_to_end(self) -> tuple[str, ...]:
        return ("nothing", "final") if self.resets else ("nothing", "final", "next")


def _errors(wrong: float, right: float) -> str:
    if _BETTER * wrong >= right:
        return ""
    return f"That explains them to within {wrong**0.5:.2g}, where a right GAE is off by {right**0.5:.2g}."


def _fault_within_episodes(inside: Products) -> str:
    advantage, value, reward, next_value, next_advantage = _Terms.of(inside)
    (one,) = inside.terms("one")
    next_reward, last_reward = reward + inside.terms("next_reward", "last_reward")
    last_value, side_value = value + inside.terms("last_value", "side_value")
    last_advantage, side_advantage = advantage + inside.terms("last_advantage", "side_advantage")
    lead = advantage + value - next_value
    shift = "Store each reward with the action that earned it."
    hypotheses = {
        ("were accumulated forwards in time", "Scan from the last step, with reverse=True."): (
            lead,
            (reward, next_value, last_value - next_value, last_advantage),
        ),
        ("were accumulated along the env axis", "Scan over time, which is the rollout's first axis."): (
            lead,
            (reward, next_value, side_value - next_value, side_advantage),
        ),
        ("use the reward of the step before", shift): (lead, (last_reward, next_value, next_advantage)),
        ("use the reward of the step after", shift): (lead, (next_reward, next_value, next_advantage)),
        ("have the wrong sign", "An advantage is the return minus the value."): (
            lead - 2 * advantage,
            (reward, next_value, next_advantage),
        ),
        ("bootstrap from the same state", "Use the value of the next state."): (
            advantage,
            (reward, value, next_advantage),
        ),
    }
    # Advantages in other units than the values fit no hypothesis exactly, but come near to the last.
    rescaled = inside.square(inside.fit(advantage, one, reward, value, next_value - value, next_advantage)[1])
    right = _Recursion.within(inside).noise
    for (fault, fix), (target, sources) in hypotheses.items():
        error = inside.square(inside.fit(target, *sources)[1])
        if error < 4 * rescaled and (evidence := _errors(error, right)):
            return f"The advantages {fault}. {evidence} {fix}"
    return ""


def _fault_at_edges(sums: Sums) -> str:
    edges = {name: _Edge(products, sums["inside"]) for name, products in sums.items() if name != "inside"}
    flags = "The mask of step t must be the flag that the action of step t led to, here and in the Rollout."
    hypotheses = [
        (edges["after_end"].fits("nothing", "both"), "are cut a step late, after each episode's end", flags),
        (
            edges["before_end"].fits("nothing", "both"),
            "are cut a step early, before each episode's end",
            flags,
        ),
    ]
    for name, bootstrap in (("terminated", "nothing"), ("truncated", "the final observation's value")):
        edge = edges[name]
        hypotheses += [
            (
                edge.fits("next", *edge.ways_to_end),
                f"of {name} steps bootstrap from the reset state, which belongs to the next episode",
                f"Bootstrap there from {bootstrap}.",
            ),
            (
                edge.fits("both", *edge.ways_to_end),
                f"ignore the ends of {name} episodes, and run on into the next",
                f"Mask the next advantage with 1 − done, and bootstrap there from {bootstrap}.",
            ),
            (
                edge.fits("trace", *edge.ways_to_end),
                f"of the next episode leak into {name} ones",
                "Mask the next advantage with 1 − done, as well as the next value.",
            ),
        ]
    hypotheses.append(
        (
            edges["last"].fits("nothing", "final"),
            "of each rollout's last step have no bootstrap, although the episode goes on",
            "Start the scan from the value of the observation after the rollout.",
        )
    )
    return next(
        (f"The advantages {fault}. {evidence} {fix}" for evidence, fault, fix in hypotheses if evidence), ""
    )


def _inferred(inside: Products) -> Verdict:
    """γ, λ and the rewards' scale, as far as the fit pins them down."""
    recursion, terms = _Recursion.within(inside), _Terms.of(inside)
    rounding = inside.rounding(recursion.residual)
    if recursion.noise > 1000 * rounding:
        return undecided("no recursion fits exactly, as when rewards are clipped or shaped")

    def doubt(source: Term, *others: Term) -> float:
        own = inside.square(inside.fit(source, *others)[1])
        return math.sqrt((recursion.noise - rounding + rounding / inside.count) / own) if own else math.inf

    _, _, reward, next_value, next_advantage = terms
    doubts = doubt(next_value, reward, next_advantage), doubt(next_advantage, reward, next_value)
    if max(doubts) > _SHOWN_WITHIN or recursion.gamma < 0.1:
        return PASSED
    words = f"γ = {round(recursion.gamma, 3):g}, λ = {abs(round(recursion.decay / recursion.gamma, 3)):g}"
    if doubt(reward, next_value, next_advantage) < 0.02 * abs(recursion.scale):
        words += f", rewards × {recursion.scale:.2g}"
    return Verdict("passed", words)


def _judge(sums: Sums) -> Verdict:
    if sums["inside"].count < _LEAST_STEPS:
        return undecided("too few steps lie within episodes")
    fault = _fault_within_episodes(sums["inside"]) or _fault_at_edges(sums)
    return failed(fault) if fault else _inferred(sums["inside"])


def _judge_time_limits(sums: Sums) -> Verdict:
    if sums["inside"].count < _LEAST_STEPS or sums["time_limit"].count < _LEAST_ENDS:
        return undecided("too few steps were truncated")
    if evidence := _Edge(sums["time_limit"], sums["inside"]).fits("nothing", "final"):
        return failed(
            f"The advantages of truncated steps have no bootstrap, as if the episode had terminated. "
            f"{evidence} Many good baselines do this, but it biases values unless the policy can see the "
            "time. To mend it, bootstrap there from the final observation's value."
        )
    return PASSED


RECURSION = Measure("recursion", "rollout", for_each_agent(_take))
_NEEDS = ("rollout.value", "rollout.advantage")
ADVANTAGE_MISMATCH = Audit("advantage_mismatch", _NEEDS, (RECURSION,), _judge)
TIME_LIMIT_AS_TERMINAL = Audit("time_limit_as_terminal", _NEEDS, (RECURSION,), _judge_time_limits)
