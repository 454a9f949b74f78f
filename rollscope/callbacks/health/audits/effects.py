"""Whether actions have any effect on the env.

An effect is the change, from one step to the next, in how the observation changes or in the reward. That
leaves out what follows smoothly from the state. Each is correlated with the actions of four steps around it.
The policy's own dependence on the state gives all four the same correlation, so only their differences count.
"""

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.callbacks.health.audits.agents import Steps, for_each_agent
from rollscope.callbacks.health.audits.audit import PASSED, Audit, Measure, Sums, Verdict, failed, undecided
from rollscope.reducers.units import without_masks

_MOST_DIMENSIONS = 64
_LEAST_STEPS = 100
_LAGS = 4
"""The actions of the step after, the step itself, and the two before."""
_NOTHING = 0.05
"""The most that the shares of variance that actions explain may add up to, over all effects."""


def _take(steps: Steps) -> Sums | None:
    if steps.obs is None or steps.action is None or len(steps.valid) <= _LAGS:
        return None
    if steps.obs.shape[-1] > _MOST_DIMENSIONS:
        return None
    steps = steps.at_most(1024)
    obs, reward, length = without_masks(steps.obs), steps.reward[..., None], len(steps.valid)

    def lagged(array: jax.Array) -> list[jax.Array]:
        return [array[_LAGS - 1 - lag : length - lag] for lag in range(_LAGS)]

    after, now, before, _ = lagged(obs)
    bend, surprise = after - 2 * now + before, lagged(reward)[1] - lagged(reward)[2]
    # The products show effects whose direction depends on the state, such as a turn or a right answer.
    effects = [
        bend,
        bend * jnp.roll(now, 1, axis=-1),
        surprise * now,
        surprise,
        surprise**2,
        abs(after - now),
    ]
    mixed = (steps.action / np.arange(1, steps.action.shape[-1] + 1)).sum(axis=-1, keepdims=True)
    even = mixed % 2 if steps.discrete else jnp.square(steps.action).sum(axis=-1, keepdims=True)
    going = lagged(steps.valid & ~steps.terminated & ~steps.truncated)
    counted = (lagged(steps.valid)[0] & going[1] & going[2] & going[3]).reshape(-1, 1)

    table = jnp.concatenate([*lagged(mixed), *lagged(even), *effects, now], axis=-1)
    table = jnp.where(counted, table.reshape(len(counted), -1), 0)
    count = counted.sum()
    mean = jnp.ones(len(table)) @ table / jnp.maximum(count, 1)
    table = jnp.where(counted, table - mean, 0)
    squares = jnp.ones(len(table)) @ table**2
    varies = squares > 1e-8 * count * mean**2
    scales = jnp.where(varies, jax.lax.rsqrt(squares), 0)
    width, actions = obs.shape[-1], 2 * _LAGS
    links = (
        (table[:, :actions].T @ table[:, actions:-width]) * scales[:actions, None] * scales[actions:-width]
    )
    links = links.reshape(2, _LAGS, -1)
    # Observations that are drawn afresh at each step owe nothing to any action, and bend by 6 variances.
    evolves = (varies[-width:] & (squares[actions : actions + width] < 3 * squares[-width:])).any()
    is_noisy = jnp.square(table[:, 0] - table[:, 1]).sum() > squares[0]  # or all four lags are alike
    weight = (count >= _LEAST_STEPS) & evolves & (after != now).any() & is_noisy
    chance = varies[actions:-width].sum() / jnp.maximum(count, 1)
    return {
        "updates": weight,
        "links": weight * jnp.einsum("kie,kje->kij", links, links),
        "chance": weight * chance,
        "doubt": weight * chance / jnp.maximum(count, 1),
    }


def _judge(sums: Sums) -> Verdict:
    if not (updates := sums["updates"]):
        return undecided("actions do not vary, or observations do not follow from earlier ones")
    links, chance = sums["links"] / updates, sums["chance"] / updates
    _, own, late, later = np.diag(links[0]) - chance
    # A force that shows only in positions leaves its mark on one step. A late action does on two.
    if late > 0.5 + 10 * chance and own < late / 20 and later > 0.3 * late:
        return failed(
            f"The action of the step before explains {late / max(own, chance):.0f} times as much of the change "
            "in observation and reward as the step's own. Unless the env has that delay on purpose, step it "
            "with the action that was just sampled."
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
