"""Whether actions have any effect on the env.

An effect is the change, from one step to the next, in how the observation changes or in the reward. That
leaves out what follows smoothly from the state. Each is correlated with the actions of four steps around it.
The policy's own dependence on the state gives all four the same correlation, so only their differences count.
"""

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.callbacks.health.audits.agents import Steps, first_envs, for_each_agent
from rollscope.callbacks.health.audits.audit import PASSED, Audit, Measure, Sums, Verdict, failed, undecided
from rollscope.callbacks.health.audits.products import sums_of
from rollscope.reducers.kernels import reduce_together, stacked
from rollscope.reducers.units import without_masks

_MOST_DIMENSIONS = 64
_LEAST_STEPS = 100
_LAGS = 4
"""The actions of the step after, the step itself, and the two before."""
_NOTHING = 0.05
"""The most that the shares of variance that actions explain may add up to, over all effects."""


def _take(whole: Steps) -> Sums | None:
    steps = first_envs(whole, 1024)
    if steps.obs is None or steps.action is None or steps.obs.shape[-1] > _MOST_DIMENSIONS:
        return None
    if steps.valid[_LAGS - 1 :].size < _LEAST_STEPS:
        return None
    obs, reward, length = without_masks(steps.obs), steps.reward[..., None], len(steps.valid)

    def lagged(array: jax.Array) -> list[jax.Array]:
        return [array[_LAGS - 1 - lag : length - lag] for lag in range(_LAGS)]

    going = lagged(steps.valid & ~steps.terminated & ~steps.truncated)
    counted = lagged(steps.valid)[0] & going[1] & going[2] & going[3]
    count, (after, now, before, _) = counted.sum(), lagged(obs)
    bend, surprise = after - 2 * now + before, lagged(reward)[1] - lagged(reward)[2]
    dimension = np.arange(obs.shape[-1])
    # The products show effects whose direction depends on the state, such as a turn or a right answer.
    turns, answers = bend * now[..., (dimension + 1) % len(dimension)], surprise * now
    rewards = jnp.where(dimension == 0, surprise, (dimension == 1) * surprise**2)
    effects = stacked([bend, turns, answers, rewards, abs(after - now), now])

    odd = steps.action @ (1 / np.arange(1, steps.action.shape[-1] + 1))
    even = odd % 2 if steps.discrete else jnp.square(steps.action).sum(axis=-1)
    actions = stacked([*lagged(odd), *lagged(even)])

    effects, sizes = _standardised(jnp.moveaxis(effects, -1, 1).reshape(-1, counted.size), counted.ravel())
    actions, _ = _standardised(actions.reshape(-1, counted.size), counted.ravel())
    sizes, links = sizes.reshape(-1, len(dimension)), actions @ effects[: -len(dimension)].T
    # Observations that are drawn afresh at each step owe nothing to any action, and bend by 6 variances.
    live = sums_of(evolving=(sizes[0] < 3 * sizes[-1]), effects=(sizes[:-1] > 0).sum(axis=0))
    is_noisy = jnp.square(actions[0] - actions[1]).sum() > 1  # or all four lags are alike
    weight = (count >= _LEAST_STEPS) & (live["evolving"] > 0) & (after != now).any() & is_noisy
    share, links = weight / jnp.maximum(count, 1), links.reshape(2, _LAGS, -1)
    return {
        "updates": weight,
        "links": weight * jnp.einsum("kie,kje->kij", links, links),
        "chance": share * live["effects"],
        "doubt": share**2 * live["effects"],
    }


def _standardised(rows: jax.Array, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row centred and of length 1, or zeros if it is constant; and its sum of squares."""
    rows = jnp.where(counted, rows - rows[:, counted.argmax(), None], 0)  # so a constant leaves no rounding
    count, total, squares = reduce_together(
        ["sum"] * 3, [jnp.broadcast_to(counted, rows.shape) * 1.0, rows, rows**2]
    )
    mean = total / jnp.maximum(count, 1)
    squares -= mean * total
    scales = jnp.where(squares > 0, jax.lax.rsqrt(squares), 0)
    return jnp.where(counted, (rows - mean[:, None]) * scales[:, None], 0), squares


def _judge(sums: Sums) -> Verdict:
    if not (updates := sums["updates"]):
        return undecided("actions do not vary, or observations do not follow from earlier ones")
    links, chance = sums["links"] / updates, sums["chance"] / updates
    _, own, late, later = np.diag(links[0]) - chance
    # A force that shows only in positions leaves its mark on one step. A late action does on two.
    if late > 0.3 + 10 * chance and own < late / 20 and later > 0.3 * late:
        return failed(
            f"The action of the step before explains {late / max(own, chance):.0f} times as much of the "
            "change in observation and reward as the step's own. Unless the env has that delay on purpose, "
            "step it with the action that was just sampled."
        )
    contrast = np.eye(_LAGS) - 1 / _LAGS
    odd, even = np.trace(contrast @ links, axis1=1, axis2=2) - (_LAGS - 1) * chance
    doubt = 3 * np.sqrt(2 * (_LAGS - 1) * sums["doubt"]) / updates
    if max(odd, even) + doubt < _NOTHING:
        return failed(
            f"The action explains none of the change in observation or reward (under {_NOTHING:.0%} of a "
            "single dimension's variance, over all of them), so the env seems to get another action than "
            "the one in the rollout. Look for a second sample, a constant, or a cast that rounds it away."
        )
    return PASSED


EFFECTS = Measure("effects", "rollout", for_each_agent(_take), fades=False)
ACTION_IGNORED = Audit("action_ignored", ("rollout.obs", "rollout.action"), (EFFECTS,), _judge)
