"""Whether episodes start again, and whether their rewards say anything."""

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.audits.agents import shifted
from rollscope.callbacks.health.audits.audit import PASSED, Audit, Measure, Sums, Taken, Verdict, failed
from rollscope.callbacks.health.audits.products import sums_of
from rollscope.core.callback import Signals
from rollscope.core.signals.rollout import agent_flags
from rollscope.reducers.tree import mask_for, named_arrays

_LEAST_REPEATS = 16
_LONG = {"updates": 32, "time": 128, "steps": 4096}
"""A sparse reward may well take a while to find."""


def _take(signals: Signals, first_reward: jax.Array) -> Taken:
    rollout, is_first = signals.rollout, signals.clock.update == 0
    done, cut_short, by_agent = agent_flags(rollout)
    if not done.size:
        return Taken({})
    valid = by_agent.any(axis=-1)
    ended = valid & (done | ~by_agent).all(axis=-1)
    truncated, going = ended & cut_short.any(axis=-1), valid & ~ended
    terminations = (ended & ~truncated).sum(axis=1, keepdims=True)

    changes = jnp.zeros_like(valid)
    for index, (name, reward) in enumerate(named_arrays(rollout.reward, "reward").items()):
        if index == 0 and reward.size:
            first_reward = jnp.where(is_first, reward.ravel()[0].astype(float), first_reward)
        counted = True if rollout.valid is None else mask_for(name, reward.shape, rollout.valid)
        changes |= ((reward != first_reward) & counted).any(axis=tuple(range(2, reward.ndim)))
    sums = sums_of(
        steps=valid,
        going=going,
        restarts=ended & shifted(going, 1),
        repeats=ended & shifted(ended, 1),
        repeated_limits=truncated & shifted(truncated, 1),
        changes=changes,
        # Episodes that all end on the same step have the same length.
        lone_ends=ended & (terminations > 0) & (terminations < max(2, valid.shape[1])),
    )
    return Taken(
        {
            "": {
                **sums,
                "updates": 1.0,
                "time": float(len(valid)),
                "firsts": is_first,
                "reward": is_first * first_reward,
            }
        },
        first_reward,
    )


def _judge_resets(sums: Sums) -> Verdict:
    """Where every episode has one step, as for a bandit, no step is `going`."""
    if not sums["going"]:
        return PASSED
    if sums["repeats"] >= max(_LEAST_REPEATS, sums["going"]) and not sums["restarts"]:
        return failed(
            f"Each episode's end was followed by another, {sums['repeats']:,.0f} times, so finished envs "
            "are never reset. Reset an env when it is done. If those steps are padding, say so with "
            "Rollout.valid."
        )
    if sums["repeated_limits"] >= _LEAST_REPEATS:
        return failed(
            f"{sums['repeated_limits']:,.0f} truncated steps were followed by another, so the time limit "
            "stays reached. Set an env's step count back to zero when it is reset."
        )
    return PASSED


def _judge_rewards(sums: Sums) -> Verdict:
    """Only from a run's start, since a solved task may have one reward and one length too."""
    if not sums["firsts"] or any(sums[name] < least for name, least in _LONG.items()):
        return PASSED
    if sums["changes"] or (sums["reward"] and sums["lone_ends"]):
        return PASSED
    lengths = ", and no episode has ended before the others" * bool(sums["reward"])
    return failed(
        f"Every reward of {sums['updates']:.0f} updates was {sums['reward'] + 0:g}{lengths}, so no action "
        "looks better than another. Check that the env's reward reaches the rollout. If it is sparse, "
        "try shaping it, easier starts or more exploration."
    )


EPISODES = Measure("episodes", "rollout", _take, memory=(), fades=False)
ENV_NEVER_RESETS = Audit("env_never_resets", ("rollout",), (EPISODES,), _judge_resets)
REWARD_CONSTANT = Audit("reward_constant", ("rollout",), (EPISODES,), _judge_rewards)
