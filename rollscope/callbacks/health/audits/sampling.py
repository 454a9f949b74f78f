"""Whether actions are independent draws from the policy whose log-probabilities were stored."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.callbacks.health.audits.agents import MOST_AGENTS, Steps, first_envs, shifted, steps_by_agent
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
from rollscope.callbacks.health.audits.votes import VOTES
from rollscope.core.callback import Signals
from rollscope.reducers.kernels import reduce_together, stacked

_PAIRS, _ENVS = 512, 16
_LARGEST_WEIGHT = 20.0
_PARTNERS = {
    "envs": ("neighbouring envs", "Split the key, so that each env has its own."),
    "steps": ("successive steps", "Split the key at each step, and carry the new one."),
    "updates": ("successive updates", "Return the advanced key from the update, and use it in the next."),
    "devices": ("envs on different devices", "Fold the device's index into its key."),
}


def _corner(array: jax.Array) -> jax.Array:
    """The first steps of the first envs, flat and of a fixed size, so that the next update can keep them."""
    envs = min(array.shape[1], _ENVS)
    flat = array[: _PAIRS // envs, :envs].ravel()
    return jnp.pad(flat, (0, _PAIRS - flat.size))


def _compare(
    steps: Steps, action: jax.Array, log_prob: jax.Array, earlier: jax.Array
) -> tuple[Sums, jax.Array]:
    """How alike draws are to their partners. Each is marked by its action, or if continuous by its noise."""
    envs, dimensions = action.shape[1:]
    mark = (action * np.sqrt(np.arange(dimensions) + np.pi)).sum(axis=-1) if steps.discrete else log_prob
    mark = jnp.where(steps.valid & jnp.isfinite(mark), mark, jnp.inf)

    def draws(marks: jax.Array) -> jax.Array:
        """Zero stands for no draw, as it does in the padding and in the first memory."""
        return _corner(jnp.where(marks == jnp.inf, 0, jnp.where(marks == 0, 1e-30, marks)))

    def beside(by: int, axis: int) -> jax.Array:
        return draws(jnp.where(shifted(steps.valid, -by, axis), shifted(mark, -by, axis), jnp.inf))

    own, half = draws(mark), envs // 2
    far = draws(jnp.roll(mark, half, axis=1)) if envs > 2 else jnp.zeros(_PAIRS)
    partners = stacked([beside(1, axis=1), beside(1, axis=0), earlier, far])
    paired = (own != 0) & (partners != 0)
    if steps.discrete:  # for independent draws, 1(a = a′) ÷ π(a) has a mean of at most 1
        likeness = (own == partners) * jnp.minimum(jnp.exp(-_corner(log_prob)), _LARGEST_WEIGHT)
    else:
        likeness = jnp.square(own - partners)
    likeness = jnp.where(paired, likeness, 0)
    return {"pairs": stacked(reduce_together(["sum"] * 3, [1.0 * paired, likeness, likeness**2])).T}, own


def _take(signals: Signals, memory: jax.Array) -> Taken:
    found = {}
    for row, (agent, steps) in enumerate(steps_by_agent(signals.rollout).items()):
        if steps.action is None or steps.log_prob is None:
            continue
        sums, marks = _compare(steps, steps.action, steps.log_prob, memory[row])
        memory = memory.at[row].set(marks)
        valid, size, log_prob = first_envs((steps.valid, abs(steps.action), steps.log_prob), 2048)
        bound = {} if steps.discrete else {"at_bound": (size == size.max()).mean(axis=-1) * valid}
        moments = sums_of(count=valid, log_prob=log_prob, square=log_prob**2, cube=log_prob**3, **bound)
        found[agent] = {
            **sums,
            **moments,
            "dimensions": moments["count"] * size.shape[-1] * (not steps.discrete),
        }
    return Taken(found, memory)


def _moments(draws: Sums) -> tuple[int, float, float]:
    """The dimensions of a continuous action, or 0, and the mean and variance of the log-probability."""
    count = draws["count"]
    mean = draws["log_prob"] / count
    return round(draws["dimensions"] / count), mean, draws["square"] / count - mean**2


def _judge_keys(draws: Sums) -> Verdict:
    if draws["pairs"][:, 0].max() < 50:
        return undecided("too few actions")
    dimensions, _, variance = _moments(draws)
    for kind, (count, total, squares) in zip(_PARTNERS, draws["pairs"], strict=True):
        if count < 50:
            continue
        (partners, fix), mean = _PARTNERS[kind], total / count
        if not dimensions and mean > 1.25 and (mean - 1) * count > 7 * math.sqrt(squares - count):
            return failed(
                f"The actions of {partners} agree {mean:.2f} times as often as independent draws from the "
                f"policy would, so they share a random key, or are not sampled at all. {fix}"
            )
        # Noise that is held for some steps on purpose, as by gSDE, still changes a little with the state.
        limit = 1e-4 * variance if kind == "steps" else min(0.4 * variance, dimensions / 4)
        if dimensions and variance > 0.05 and mean < limit:
            return failed(
                f"The log-probabilities of {partners} have a correlation of {1 - mean / variance / 2:.3f}, "
                f"so their actions have the same noise, from the same random key. {fix}"
            )
    return PASSED


def _judge_log_probs(draws: Sums, votes: Sums) -> Verdict:
    """A Gaussian's −log π has a mean of its entropy, and a variance of at least ½ for each dimension."""
    if draws["count"] < 100 or not votes.get("firsts"):
        return undecided("too few actions")
    dimensions, mean, variance = _moments(draws)
    entropy, doubt = (
        votes["first_entropy"] / votes["firsts"],
        6 * math.sqrt(max(variance, 0) / draws["count"]),
    )
    gap, margin = entropy + mean, doubt + 0.02 * max(dimensions, 1)
    if abs(gap) <= margin:
        return PASSED
    seen = f"−log_prob averages {-mean:.3g}, but the entropy is {entropy:.3g}."

    def is_near(found: float, wanted: float) -> bool:
        return abs(found - wanted) < margin / 2 + 0.05 * abs(wanted)

    if not dimensions and mean > 0:
        return failed(
            f"{seen} No discrete action has a positive log-probability, so these are probabilities, logits "
            "or negated. Store the log-softmax of the action's logit."
        )
    if dimensions and variance < 0.01 and is_near(gap, dimensions / 2):
        return failed(
            f"{seen} That is the density at the mean, so actions are not sampled and nothing is explored. "
            "Sample them while training, and take the mean only to evaluate."
        )
    # Squashed actions may have the same mean and variance, but not a Gaussian's long tail of unlikely ones.
    third_moment = draws["cube"] / draws["count"] - 3 * mean * variance - mean**3
    is_one_gaussian = any(
        abs(variance / (0.5 / averaged) - 1) < 0.25 and third_moment < -0.5 / averaged**2
        for averaged in (1, dimensions or 1)
    )
    if dimensions > 1 and is_near(-mean, entropy / dimensions) and is_one_gaussian:
        return failed(
            f"{seen} That is the share of one of the action's {dimensions} dimensions, so the "
            "log-probability is not summed over them. Sum it over the last axis."
        )
    at_bound = draws.get("at_bound", 0) / draws["count"]
    if at_bound > 0.01 and 0 < gap < dimensions / 2 and variance < 0.85 * dimensions / 2:
        return failed(
            f"{seen} {at_bound:.0%} of the actions sit exactly at a bound, so the log-probability is that of "
            "the clipped action, which biases the gradient. Store the sample and its log-probability, and "
            "clip only what the env gets."
        )
    return undecided("log_prob and the entropy differ, as they may for squashed actions")


DRAWS = Measure("draws", "rollout", _take, memory=(MOST_AGENTS, _PAIRS))
_NEEDS = ("rollout.action", "rollout.log_prob")
RANDOM_KEY_REUSED = Audit("random_key_reused", _NEEDS, (DRAWS,), _judge_keys)
LOG_PROB_MISMATCH = Audit(
    "log_prob_mismatch", (*_NEEDS, "minibatch.entropy"), (DRAWS, VOTES), _judge_log_probs
)
