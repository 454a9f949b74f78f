"""The stage `advantages`: a recursion over rewards, values and ends, up to the rollout's last step."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rollscope.diagnosis.stages.fits import fit, rms
from rollscope.diagnosis.stages.recursion import LEAST_STEPS, Recursion, with_usual_rewards
from rollscope.diagnosis.stages.targets import raw_advantage
from rollscope.diagnosis.stages.update import Update, shifted
from rollscope.diagnosis.stages.verdicts import (
    Verdict,
    Verdicts,
    against_config,
    configured,
    departs,
    matches,
    not_judged,
)

_LEAST_ENDS = 3
_FLAGS = "The mask of step t must be the flag that the action of step t led to, here and in the Rollout."
_SHIFT = "Store each reward with the action that earned it."
_LAST = "Start the scan from the value of the observation after the rollout."


def judge(update: Update) -> Verdicts:
    if (advantage := raw_advantage(update)) is None:
        yield not_judged("pass Rollout.value, and advantage or value_target")
        return
    plain = Recursion.within_episodes(update, advantage)
    if plain.steps.sum() < LEAST_STEPS or not (advantage.any() or plain.reward.any()):
        yield not_judged("too few steps lie within episodes, or have a reward")
        return
    if not advantage.any():
        yield departs("Every advantage is 0, although there are rewards.")
        return
    rewards, gae = with_usual_rewards(plain)
    for fault, fix, wrong in _wrong_within_episodes(update, plain):
        right = replace(gae, steps=gae.steps & wrong.steps)
        if right.steps.sum() >= LEAST_STEPS and wrong.beats(right):
            yield _named(update, fault, fix, wrong, right)
            return
    if not gae.holds:
        yield _in_other_units(update, gae)
    elif problem := _out_of_range(gae):
        yield problem
    else:
        yield from _settings(update, gae, rewards)
        yield from _at_ends(update, gae)
        yield from _at_last_step(update, gae)


def _wrong_within_episodes(update: Update, plain: Recursion) -> Iterator[tuple[str, str, Recursion]]:
    advantage, reward = plain.advantage, plain.reward
    has_neighbour = shifted(update.rollout["valid"], 1, axis=1) & (
        np.diff(update.rollout["env"], append=0) == 1
    )
    yield (
        "were accumulated forwards in time",
        "Scan from the last step, with reverse=True.",
        replace(plain, next_advantage=shifted(advantage, -1)),
    )
    yield (
        "were accumulated along the env axis",
        "Scan over time, which is the rollout's first axis.",
        replace(plain, next_advantage=shifted(advantage, 1, axis=1), steps=plain.steps & has_neighbour),
    )
    yield "use the reward of the step before", _SHIFT, replace(plain, reward=shifted(reward, -1))
    yield "use the reward of the step after", _SHIFT, replace(plain, reward=shifted(reward, 1))
    yield (
        "have the wrong sign",
        "An advantage is the return minus the value.",
        replace(plain, advantage=-advantage, next_advantage=-plain.next_advantage),
    )
    yield (
        "bootstrap from the same state",
        "Use the value of the next state.",
        replace(plain, next_value=plain.value),
    )


def _in_other_units(update: Update, gae: Recursion) -> Verdict:
    """Allow for values that are normalised, or rewards that are shifted or changed a little."""
    terms = (gae.reward, -gae.value, gae.next_value, gae.next_advantage)
    free = fit(gae.advantage[gae.steps], *(term[gae.steps] for term in terms), 1)
    scale, unit, discounted, decay, _ = free.weights
    if free.error <= gae.tolerance and unit > 0 <= scale and -0.01 < decay < discounted / unit + 0.01 < 1.02:
        return matches(f"GAE with normalised values or shifted rewards, γ = {discounted / unit:.3g}")
    if rms(gae.fit.residual) < 0.1 * gae.fit.weights[0] * rms(gae.reward[gae.steps]):
        return not_judged("GAE fits only roughly; pass Rollout.reward as GAE sees it, and episode_return")
    return departs(f"No GAE fits within episodes, unless it sees other rewards. {_example(update, gae, gae)}")


def _out_of_range(gae: Recursion) -> Verdict | None:
    (scale, gamma, decay), doubts = gae.fit.weights, gae.doubts + 0.002
    fitted = f"They follow A = {scale:.3g}·r + {gamma:.3g}·V′ − V {decay:+.3g}·A′."
    if scale < -doubts[0]:
        return departs(f"The advantages count rewards with the wrong sign. {fitted}", "advantage_mismatch")
    if gamma > 1 + doubts[1] or not -doubts[2] <= decay <= min(gamma + doubts[1], 1) + doubts[2]:
        return departs(f"No γ and λ between 0 and 1 fit the advantages. {fitted} The last weight is γλ.")
    return None


def _settings(update: Update, gae: Recursion, rewards: str) -> Verdicts:
    (scale, gamma, decay), doubts = gae.fit.weights, gae.doubts
    if doubts[1:].max() > 0.005 or gamma < 0.01:
        yield not_judged("GAE fits, but the values are too alike to show γ and λ")
        return
    if not rewards and doubts[0] < 0.02 * scale and abs(scale - 1) > 0.005:
        rewards = f"rewards × {scale:.2g}"
    settings = f"GAE, γ = {round(gamma, 3):g}, λ = {abs(round(decay / gamma, 3)):g}"
    yield matches(f"{settings}, {rewards}" if rewards else settings)
    yield from against_config(update, "γ", gamma, doubts[1] + 0.002)
    yield from against_config(update, "λ", decay / gamma, doubts[1:].sum() / gamma + 0.002)


def _at_ends(update: Update, gae: Recursion) -> Verdicts:
    terminated, truncated = update.rollout["terminated"], update.rollout["truncated"]
    continues = update.going & shifted(update.rollout["valid"], 1)
    after, before = continues & shifted(update.ended, -1), continues & shifted(update.ended, 1)
    for steps, fault in ((after, "late, after"), (before, "early, before")):
        wrong, right = gae.also(steps, 0, 0), gae.also(steps, gae.next_value, gae.next_advantage)
        if steps.sum() >= _LEAST_ENDS and wrong.beats(right):
            yield _named(update, f"are cut a step {fault} each episode's end", _FLAGS, wrong, right, gae)
            return
    yield from _carried_over(update, gae, "terminated", "0")
    yield from _carried_over(update, gae, "truncated", "the final observation's value")

    if not gae.reward[gae.steps].any():  # the steps within episodes do not show the scale of a final reward
        terminated = terminated & (gae.reward == 0)
    # A loop may flag its time limits as terminations, and yet bootstrap there.
    limits = terminated & (abs(_bootstraps(gae)) > gae.tolerance) & _is_near_own_value(gae)
    is_fixed_length = len(set(_episode_lengths(update)[limits]) - {0}) <= 1
    limits &= is_fixed_length and not truncated.any()
    whole = gae.also(continues, gae.next_value, gae.next_advantage).also(terminated & ~limits, 0, 0)
    if not whole.holds:
        yield departs(f"GAE fits within episodes, but not at their ends. {_example(update, whole, gae)}")
    elif not update.ended.any():
        yield not_judged("the ends of episodes, since the sample has none", "ends")
    else:
        yield matches("cut at ends", "ends")
    yield from _at_time_limits(update, gae)


def _carried_over(update: Update, gae: Recursion, kind: str, bootstrap: str) -> Verdicts:
    """Look for terms of the next episode in the last step of this one."""
    steps = update.rollout[kind] & shifted(update.rollout["valid"], 1)
    if steps.sum() < _LEAST_ENDS:
        return
    jumps = gae.next_value - gae.value
    rights = [gae.also(steps, 0, 0), gae.also(steps, gae.value, 0)]
    if rms(jumps[steps]) < 2 * rms(jumps[gae.steps]):  # under next-step autoreset, this is the final state
        rights.append(gae.also(steps, gae.next_value, 0))
    wrongs: dict[str, tuple[np.ndarray | float, np.ndarray | float]] = {
        f"of {kind} steps bootstrap from the reset state, which belongs to the next episode": (
            gae.next_value,
            0,
        ),
        f"ignore the ends of {kind} episodes, and run on into the next": (gae.next_value, gae.next_advantage),
        f"of the next episode leak into {kind} ones": (0, gae.next_advantage),
    }
    for fault, terms in wrongs.items():
        wrong = gae.also(steps, *terms)
        if all(map(wrong.beats, rights)):
            fix = f"There, use {bootstrap} as the next value, and 0 as the next advantage."
            yield _named(update, fault, fix, wrong, rights[kind == "truncated"], gae)


def _at_time_limits(update: Update, gae: Recursion) -> Verdicts:
    steps = update.rollout["truncated"] & np.isfinite(gae.reward) & (gae.advantage != 0)  # brax leaves a 0
    yield from _leaks(gae, steps & shifted(update.rollout["valid"], 1))
    if steps.sum() < _LEAST_ENDS or not gae.also(steps, 0, 0).beats(gae.also(steps, gae.value, 0)):
        return
    scale, gamma, _ = gae.also(steps, 0, 0).fit.weights  # a sparse reward shows its scale only here
    rises, future = scale * (gae.reward - shifted(gae.reward, -1)), gamma * gae.value[steps]
    if np.median(abs(future)) < 3 * rms(np.nan_to_num(rises[gae.steps])):
        yield not_judged("time limits, whose values are too small to tell from rewards", "limits")
    elif np.median(abs(rises[steps] - future)) < np.median(abs(rises[steps])):
        yield matches(
            "γV is in the reward at time limits, so true returns need the env's own reward", "limits"
        )
    elif abs(np.median(rises[steps] * np.sign(future))) < 0.1 * np.median(abs(future)):
        yield matches("time limits count as terminations", "limits")
        yield Verdict(
            "matches",
            "The advantages of truncated steps have no bootstrap, as if the episode had terminated. Many "
            "good baselines do this, but it biases values unless the policy can see the time. To mend it, "
            "bootstrap there from the final observation's value.",
            "time_limit_as_terminal",
        )


def _leaks(gae: Recursion, steps: np.ndarray) -> Verdicts:
    """Whatever a truncated step bootstraps from, it owes nothing to the advantages of the next episode."""
    if steps.sum() < 12:
        return
    terms = (gae.next_advantage, gae.value, gae.reward)
    line = fit(gae.advantage[steps], *(term[steps] for term in terms), 1)
    weight, doubt = line.weights[0], line.doubts[0] * (rms(line.residual) + gae.rounding)
    if weight > 0.1 + 10 * doubt:
        yield departs(
            f"The advantages of {steps.sum()} truncated steps hold {weight:.3g} × the first advantage of "
            "the next episode. Cut the recursion at time limits too."
        )


def _at_last_step(update: Update, gae: Recursion) -> Verdicts:
    """The value after the rollout is not given, but is near the last one, and seldom equal to any."""
    steps = update.going & np.isfinite(gae.reward)
    steps[:-1] = False
    if steps.sum() < _LEAST_ENDS:
        return
    near = gae.also(steps, gae.value, 0)
    changes = abs(gae.next_value - gae.value)[gae.steps]
    if (wrong := gae.also(steps, 0, 0)).beats(near):
        fault = "of each rollout's last step have no bootstrap, although the episode goes on"
        yield _named(update, fault, _LAST, wrong, near, gae)
    elif update.index < 4 and (wrong := gae.also(steps, gae.value[0], 0)).beats(near):
        # Only at first, since a solved task may repeat itself with the rollout's period.
        yield _named(
            update, "of each rollout's last step bootstrap from its first value", _LAST, wrong, near, gae
        )
    elif 100 * (near.fit.error + near.rounding) < np.median(changes) and steps.sum() > _LEAST_ENDS:
        yield departs(
            f"The advantages of each rollout's last step bootstrap from that step's own value, to within "
            f"{near.fit.error:.2g}, where values change by {np.median(changes):.2g} in a step. {_LAST}",
            "advantage_mismatch",
        )
    elif _is_near_own_value(gae)[steps].mean() < 0.5:
        yield departs(
            f"The last step's bootstrap is far from its value. {_example(update, near, gae)} {_LAST}"
        )


def _bootstraps(gae: Recursion) -> np.ndarray:
    """Find what each step would have bootstrapped from, if it is the last of its scan."""
    scale, gamma, _ = gae.fit.weights
    return (gae.advantage + gae.value - scale * gae.reward) / gamma


def _is_near_own_value(gae: Recursion) -> np.ndarray:
    reach = 2 * np.quantile(abs(gae.next_value - gae.value)[gae.steps], 0.99) + gae.tolerance
    return abs(_bootstraps(gae) - gae.value) <= reach + gae.doubts[0] * abs(gae.reward)


def _episode_lengths(update: Update) -> np.ndarray:
    """Count the valid steps since the last end, or give 0 where that end is not in the sample."""
    counts = np.cumsum(update.rollout["valid"], axis=0)
    starts = shifted(np.maximum.accumulate(counts * update.ended), -1)
    return np.where(starts > 0, counts - starts, 0)


def _named(
    update: Update, fault: str, fix: str, wrong: Recursion, right: Recursion, gae: Recursion | None = None
) -> Verdict:
    return departs(
        f"The advantages {fault}. That explains them to within {wrong.fit.error:.2g}. "
        f"{_example(update, right, gae or wrong)} {fix}",
        "advantage_mismatch",
    )


def _example(update: Update, right: Recursion, fitted: Recursion) -> str:
    """Work through the step at which a right GAE is furthest off, with the weights of another fit."""
    scale, gamma, decay = fitted.fit.weights
    if not fitted.holds and (gammas := configured(update, "γ")) and (lambdas := configured(update, "λ")):
        gamma = next(iter(gammas.values()))
        decay = gamma * next(iter(lambdas.values()))
    expected = scale * right.reward + gamma * right.next_value - right.value + decay * right.next_advantage
    errors = np.where(right.steps, abs(expected - right.advantage), -1)
    time, env = at = np.unravel_index(errors.argmax(), errors.shape)
    example = (
        f"For {update.place(int(time), int(env))}, r + γ·V′ − V + γλ·A′ is {scale * right.reward[at]:.4g} + "
        f"{gamma:.3g} × {right.next_value[at]:.4g} − {right.value[at]:.4g} + {decay:.4g} × "
        f"{right.next_advantage[at]:.4g} = {expected[at]:.4g}, but the advantage is "
        f"{right.advantage[at]:.4g}."
    )
    return example.replace("− -", "+ ")
