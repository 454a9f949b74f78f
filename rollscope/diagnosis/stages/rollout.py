"""The stage `rollout`: steps follow one another, an end starts a new episode, and actions have an effect."""

import numpy as np

from rollscope.diagnosis.stages.update import Update, shifted
from rollscope.diagnosis.verdicts import CannotTell, Verdict, departs, matches

_LEAST_REPEATS, _LEAST_STEPS = 16, 100
_MASKED = -1e7
"""Observations below this are an action mask."""
_LAGS = 4
"""The actions of the step after, the step itself, and the two before."""
_NO_EFFECT = 0.05
"""The most that the shares of variance that actions explain may add up to, over all effects."""


def resets(update: Update) -> Verdict | None:
    """Count ends that follow ends. Where every episode has one step, as for a bandit, none is `going`."""
    if not update.rollout:
        raise CannotTell("pass a Rollout")
    ended, going, truncated = update.ended, update.going, update.rollout["truncated"]
    repeats, restarts = (ended & shifted(ended, 1)).sum(), (ended & shifted(going, 1)).sum()
    limits = (truncated & shifted(truncated, 1)).sum()
    if going.any() and repeats >= _LEAST_REPEATS and not restarts:
        return departs(
            f"Each episode's end was followed by another, {repeats:,} times, so finished envs are never "
            "reset. Reset an env when it is done. If those steps are padding, say so with Rollout.valid.",
            "env_never_resets",
        )
    if going.any() and limits >= _LEAST_REPEATS:
        return departs(
            f"{limits:,} truncated steps were followed by another, so the time limit stays reached. Set an "
            "env's step count back to zero when it is reset.",
            "env_never_resets",
        )
    return matches("ends start new episodes") if restarts else None


def _observed(update: Update, *arrays: np.ndarray) -> list[np.ndarray]:
    """Give the observations without masks, and other arrays at the same steps and envs."""
    obs = update.rollout["obs"]
    valid, *others = (array[-len(obs) :, : obs.shape[1]] for array in (update.rollout["valid"], *arrays))
    return [np.where(valid[..., None] & np.isfinite(obs) & (obs > _MASKED), obs, 0), valid, *others]


def order(update: Update) -> Verdict | None:
    if not update.rollout:
        return None
    if "obs" not in update.rollout:
        raise CannotTell("the order of steps, which needs a Rollout.obs of up to 512 numbers")
    obs, valid, going, ended = _observed(update, update.going, update.ended)
    continues = going & shifted(valid, 1)
    jumps = np.linalg.norm((shifted(obs, 1) - obs) / (obs.std(axis=(0, 1)) + 1e-30), axis=-1)
    if continues.sum() < _LEAST_STEPS:
        return None
    if not jumps[continues].any() and update.index < 8:  # later, a policy may have learnt to stay put
        return departs(
            f"No dimension of the observation changed over {continues.sum():,} steps within episodes, so the "
            "policy acts blind. Check that the loop carries each step's new observation into the next.",
            "observation_constant",
        )
    at_ends, before_ends = jumps[ended & shifted(valid, 1)], jumps[continues & shifted(ended, 1)]
    has_ends = min(at_ends.size, before_ends.size) >= 8
    if has_ends and np.median(before_ends) > 3 * max(np.median(at_ends), np.median(jumps[continues])):
        return departs(
            f"The observation jumps by {np.median(before_ends):.2g} deviations on the step before an end, "
            f"and by {np.median(at_ends):.2g} at the end itself. Either the flags are stored a step late, "
            "or each step holds the observation that came after its action."
        )
    if _starts_again(update):
        return departs(
            "Two rollouts in a row began with the same observations, although their episodes had not ended. "
            "Carry the env's state and the last observation from one update into the next."
        )
    return matches()


def _starts_again(update: Update) -> bool:
    earlier, obs = update.previous, update.rollout["obs"]
    if not earlier or len(obs) <= update.rollout["time"][-1]:
        return False
    is_varied = len(np.unique(obs.reshape(-1, obs.shape[-1]), axis=0)) > obs[..., 0].size / 2
    return is_varied and earlier.going[-1].mean() > 0.5 and np.array_equal(obs[0], earlier.rollout["obs"][0])


def effects(update: Update) -> Verdict | None:
    """Correlate changes in the env with the actions of four steps around them.

    The policy's own dependence on the state gives all four the same correlation, so only differences count.
    """
    if "obs" not in update.rollout:
        return None
    update.require("Rollout.action", to="see the effect of actions")
    found = [each for one in (update.earlier, update) if one and (each := _links(one))]
    if not found:
        return None
    links = np.mean([each[0] for each in found], axis=0)
    chances, counts = np.array([each[1:] for each in found]).T
    chance, margin = chances.mean(), 3 * np.sqrt(2 * (_LAGS - 1) * (chances / counts).sum()) / len(found)
    _, own, late, later = np.diag(links[0]) - chance
    odd, even = np.trace((np.eye(_LAGS) - 1 / _LAGS) @ links, axis1=1, axis2=2) - (_LAGS - 1) * chance
    # A force that shows only in positions leaves its mark on one step. A late action does on two.
    if late > 0.3 + 10 * chance and own < late / 20 and later > 0.3 * late:
        return matches("the env reacts to the action of the step before, which is right only with that delay")
    if max(odd, even) + margin < _NO_EFFECT and len(found) > 1 and update.index < 32:
        return departs(
            f"The action explains none of the change in observation or reward (under {_NO_EFFECT:.0%} of a "
            "single dimension's variance, over all of them), so the env seems to get another action than the "
            "one in the rollout. Look for a second sample, a constant, or a cast that rounds it away.",
            "action_ignored",
        )
    return matches("actions have an effect") if max(odd, even) > margin else None


def _links(update: Update) -> tuple[np.ndarray, float, int] | None:
    """Give the products of actions' correlations with effects, their size by chance, and the steps."""
    rollout = update.rollout
    obs, valid, going, reward, action = _observed(update, update.going, rollout["reward"], rollout["action"])
    counted = shifted(valid, 1) & going & shifted(going, -1) & shifted(going, -2)
    if counted.sum() < _LEAST_STEPS or obs.shape[-1] > 64:
        return None
    now, change = obs[counted], (shifted(obs, 1) - obs)[counted]
    bend = change - (obs - shifted(obs, -1))[counted]
    surprise = (reward - shifted(reward, -1))[counted][:, None]
    odd = action @ (1 / np.arange(1, action.shape[-1] + 1))
    even = np.square(action).sum(axis=-1) if rollout["is_continuous"] else odd % 2
    actions = _unit_columns(
        np.stack([shifted(each, 1 - lag)[counted] for each in (odd, even) for lag in range(_LAGS)], axis=1)
    )
    # Observations that are drawn afresh at each step owe nothing to any action, and bend by 6 variances.
    is_evolving = change.any() and (bend.var(axis=0) < 3 * now.var(axis=0)).any()
    if not is_evolving or not np.square(actions[:, 0] - actions[:, 1]).sum() > 1:
        return None
    # The products show effects whose direction depends on the state, such as a turn or a right answer.
    turns, answers = bend * np.roll(now, -1, axis=1), surprise * now
    signs = _unit_columns(np.hstack([bend, turns, answers, surprise, surprise**2, abs(change)]))
    links = (actions.T @ signs).reshape(2, _LAGS, -1)
    return links @ links.transpose(0, 2, 1), signs.any(axis=0).sum() / len(now), len(now)


def _unit_columns(columns: np.ndarray) -> np.ndarray:
    """Centre each column and give it a length of 1. A constant one becomes zeros."""
    centred = (columns - columns.mean(axis=0)) * (np.ptp(columns, axis=0) > 0)
    return centred / (np.linalg.norm(centred, axis=0) + 1e-300)


def scale(update: Update) -> Verdict | None:
    """Look for one huge dimension. Unless the network normalises it, the first values follow it alone."""
    if update.index or not update.rollout.get("obs_is_floating"):
        return None
    obs, valid, value = _observed(update, update.rollout.get("value", update.rollout["reward"]))
    sizes = np.sqrt(np.square(obs).sum(axis=(0, 1)) / valid.sum())
    largest = sizes.argmax()
    others = np.delete(sizes, largest)
    if not (others := others[others > 1e-3]).size:
        return None
    size, usual = sizes[largest], np.exp(np.log(others).mean())
    is_raw = (
        _follows_alone(value[valid], obs[valid][:, largest])
        if "value" in update.rollout
        else size > 100 * usual
    )
    if not (size > 10 and size > 30 * usual and is_raw):
        return None
    message = (
        f"Dimension {largest} of the observation has a size of {size:.3g}, and the others of about "
        f"{usual:.2g}, so it drowns them in the first layer. Unless the network does so itself, normalise "
        "each dimension."
    )
    return Verdict("", alarm="observation_scale", message=message)


def _follows_alone(value: np.ndarray, dimension: np.ndarray) -> bool:
    """Tell whether the value is a function of one dimension, or goes flat where that saturates the units."""
    ranks = dimension.argsort()
    jumps, sizes = np.square(np.diff(value[ranks])), abs(dimension[ranks][1:])
    is_far = sizes > np.median(sizes)
    saturates = np.unique(sizes).size > sizes.size / 2 and jumps[is_far].sum() < 0.1 * jumps[~is_far].sum()
    return bool(saturates or jumps.mean() / 2 < 0.005 * value.var())
