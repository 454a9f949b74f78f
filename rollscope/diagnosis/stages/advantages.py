"""The stage `advantages`: a recursion over rewards, values and ends, up to the rollout's last step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from rollscope.diagnosis.stages.fits import fit, rms
from rollscope.diagnosis.stages.recursion import LEAST_STEPS, Recursion
from rollscope.diagnosis.stages.settings import against_config, configured
from rollscope.diagnosis.stages.targets import raw_advantage
from rollscope.diagnosis.stages.update import Update, shifted
from rollscope.diagnosis.verdicts import CannotTell, Verdict, departs, matches

_LEAST_ENDS = 3
_FLAGS = "The mask of step t must be the flag that the action of step t led to, here and in the Rollout."
_SHIFT = "Store each reward with the action that earned it."
_LAST = "Start the scan from the value of the observation after the rollout."


@lru_cache(maxsize=1)  # each of the stage's checks starts from it
def _fitted(update: Update) -> Recursion | Verdict:
    """Fit GAE within episodes. Where no usual one fits, give the verdict in its place."""
    advantage = raw_advantage(update)
    plain = Recursion.within_episodes(update, advantage)
    if plain.steps.sum() < LEAST_STEPS or not (advantage.any() or plain.reward.any()):
        raise CannotTell("too few steps lie within episodes, or have a reward")
    if not advantage.any():
        return departs("Every advantage is 0, although there are rewards.")
    gae = plain.with_usual_rewards()
    for fault, fix, wrong in _wrong_recursions(update, plain):
        right = replace(gae, steps=gae.steps & wrong.steps)
        if right.steps.sum() >= LEAST_STEPS and wrong.beats(right) and wrong.is_in_range:
            return _named(update, fault, fix, wrong, right)
    if not gae.holds:
        return _in_other_units(update, gae)
    if gae.is_in_range:
        return gae
    scale, gamma, decay = gae.fit.weights
    fitted = f"They follow A = {scale:.3g}·r + {gamma:.3g}·V′ − V {decay:+.3g}·A′."
    if scale < -0.002 - gae.margins[0]:
        return departs(f"The advantages count rewards with the wrong sign. {fitted}", "advantage_mismatch")
    return departs(f"No γ and λ between 0 and 1 fit the advantages. {fitted} The last weight is γλ.")


def _wrong_recursions(update: Update, plain: Recursion) -> Iterator[tuple[str, str, Recursion]]:
    advantage, reward, rollout = plain.advantage, plain.reward, update.rollout
    has_neighbour = shifted(rollout["valid"], 1, axis=1) & (np.diff(rollout["env"], append=0) == 1)
    forwards = replace(plain, next_advantage=shifted(advantage, -1))
    across = replace(plain, next_advantage=shifted(advantage, 1, axis=1), steps=plain.steps & has_neighbour)
    negated = replace(plain, advantage=-advantage, next_advantage=-plain.next_advantage)
    in_place = replace(plain, next_value=plain.value)
    yield "were accumulated forwards in time", "Scan from the last step, with reverse=True.", forwards
    yield "were accumulated along the env axis", "Scan over time, which is the rollout's first axis.", across
    yield "use the reward of the step before", _SHIFT, replace(plain, reward=shifted(reward, -1))
    yield "use the reward of the step after", _SHIFT, replace(plain, reward=shifted(reward, 1))
    yield "have the wrong sign", "An advantage is the return minus the value.", negated
    yield "bootstrap from the same state", "Use the value of the next state.", in_place


def _in_other_units(update: Update, gae: Recursion) -> Verdict:
    """Allow for values that are normalised, or rewards that are shifted or changed a little."""
    terms = (gae.reward, -gae.value, gae.next_value, gae.next_advantage)
    free = fit(gae.advantage[gae.steps], *(term[gae.steps] for term in terms), 1)
    scale, unit, discounted, decay, _ = free.weights
    is_gae = unit > 0 <= scale and -0.01 < decay < discounted / unit + 0.01 < 1.02 and discounted > 0.1 * unit
    if free.error <= gae.tolerance and is_gae:
        gamma = discounted / unit
        formula = f"GAE with normalised values or shifted rewards, γ = {gamma:.3g}"
        return against_config(update, "γ", gamma, margin=0.05) or matches(formula)
    if (
        rms(gae.fit.residual) < 0.1 * gae.fit.weights[0] * rms(gae.reward[gae.steps])
        and free.error > gae.rounding
    ):
        raise CannotTell("GAE fits only roughly; pass Rollout.reward as GAE sees it, and episode_return")
    return departs(f"No GAE fits within episodes, unless it sees other rewards. {_example(update, gae, gae)}")


def within_episodes(update: Update) -> Verdict:
    if not isinstance(gae := _fitted(update), Recursion):
        return gae
    (scale, gamma, decay), margins, rewards = gae.fit.weights, gae.margins, gae.changes
    if margins[1:].max() > 0.005:
        raise CannotTell("GAE fits, but the values are too alike to show γ and λ")
    if abs(scale) + margins[0] < 1e-6 and gae.reward[gae.steps].any():
        example = _example(update, gae, gae)
        return departs(f"The advantages owe nothing to the rewards, which count as 0. {example}")
    if not rewards and margins[0] < 0.02 * scale and abs(scale - 1) > 0.005:
        rewards = f"rewards × {scale:.2g}"
    lam = decay / gamma if gamma > 0.01 else 0
    formula = f"GAE, γ = {abs(round(gamma, 3)):g}, λ = {abs(round(lam, 3)):g}"
    return (
        against_config(update, "γ", gamma, margin=margins[1] + 0.002)
        or against_config(update, "λ", lam, margin=(margins[1:].sum() + 0.002) / abs(gamma))
        or matches(f"{formula}, {rewards}" if rewards else formula)
    )


def at_ends(update: Update) -> Verdict | None:
    if not isinstance(gae := _fitted(update), Recursion):
        return None
    if not update.ended.any():
        raise CannotTell("the ends of episodes, since the sample has none")
    continues = update.going & shifted(update.rollout["valid"], 1)
    for fault, fix, wrong, rights in _wrong_ends(update, gae, continues):
        # Where all values are alike, a wrong formula may come near, but not as near as GAE within episodes.
        if wrong.beats(*rights) and wrong.fit.error <= 10 * (gae.fit.error + gae.rounding):
            return _named(update, fault, fix, wrong, rights[0], gae)

    terminated = update.rollout["terminated"] & ~_flagged_time_limits(update, gae)
    if not gae.reward[gae.steps].any():  # the steps within episodes do not show the scale of a final reward
        terminated &= gae.reward == 0
    whole = gae.also(continues, gae.next_value, gae.next_advantage).also(terminated, 0)
    if whole.holds or whole.with_usual_rewards().holds:  # only a final reward may be large enough to clip
        return matches("cut at ends")
    example = _example(update, whole, gae)
    # A wrong mask on the rollout's last step shows in few samples, so an exact fit needs no second one.
    is_exact = not gae.changes and gae.fit.error <= gae.rounding
    return departs(f"GAE fits within episodes, but not at their ends. {example}", is_final=is_exact)


def _wrong_ends(
    update: Update, gae: Recursion, continues: np.ndarray
) -> Iterator[tuple[str, str, Recursion, list[Recursion]]]:
    """List the known faults at ends, with the fix, the recursion, and the right ones that it must beat."""
    next_value, next_advantage = gae.next_value, gae.next_advantage
    for by, fault in ((-1, "late, after"), (1, "early, before")):
        if (steps := continues & shifted(update.ended, by)).sum() >= _LEAST_ENDS:
            right = gae.also(steps, next_value, next_advantage)
            yield f"are cut a step {fault} each episode's end", _FLAGS, gae.also(steps, 0), [right]
    for kind, bootstrap in (("terminated", "0"), ("truncated", "the final observation's value")):
        if (steps := update.rollout[kind] & shifted(update.rollout["valid"], 1)).sum() < _LEAST_ENDS:
            continue
        fix = f"There, use {bootstrap} as the next value, and 0 as the next advantage."
        rights = [gae.also(steps, 0), gae.also(steps, gae.value)][:: 1 if kind == "terminated" else -1]
        from_reset = gae.also(steps, next_value)
        # Under next-step autoreset, the next state is the final one.
        if rms((next_value - gae.value)[steps]) < 2 * rms(gae.value_changes):
            rights.append(from_reset)
        fault = f"of {kind} steps bootstrap from the reset state, which belongs to the next episode"
        yield fault, fix, from_reset, rights
        fault = f"ignore the ends of {kind} episodes, and run on into the next"
        yield fault, fix, gae.also(steps, next_value, next_advantage), rights
        yield f"of the next episode leak into {kind} ones", fix, gae.also(steps, 0, next_advantage), rights


def _flagged_time_limits(update: Update, gae: Recursion) -> np.ndarray:
    """Find the terminations that are really time limits: they bootstrap, and no episode is longer."""
    limits = update.rollout["terminated"] & (abs(gae.bootstraps) > gae.tolerance) & gae.bootstraps_nearby
    counts = np.cumsum(update.rollout["valid"], axis=0)
    starts = shifted(np.maximum.accumulate(counts * update.ended), -1)  # 0 if that lies before the sample
    lengths = counts - starts
    return limits & ~update.rollout["truncated"].any() & ((starts == 0) | (lengths == lengths.max()))


def at_time_limits(update: Update) -> Verdict | None:
    if not isinstance(gae := _fitted(update), Recursion):
        return None
    steps = update.rollout["truncated"] & np.isfinite(gae.reward) & (gae.advantage != 0)  # brax leaves a 0
    if steps.sum() < _LEAST_ENDS:
        return None
    cut, near = gae.also(steps, 0), gae.also(steps, gae.value)
    if cut.beats(near):
        return _without_bootstrap(gae, cut, steps)
    if not cut.holds and gae.bootstraps_nearby[steps].mean() < 0.25:
        return departs(f"The bootstrap at time limits is far from the value. {_example(update, near, gae)}")
    return _leak(gae, steps & shifted(update.rollout["valid"], 1)) or matches()


def _without_bootstrap(gae: Recursion, cut: Recursion, steps: np.ndarray) -> Verdict | None:
    """Tell whether the reward of a truncated step holds the future, by how much it exceeds the one before."""
    scale, gamma, _ = cut.fit.weights  # a sparse reward shows its scale only here
    rises, future = scale * (gae.reward - shifted(gae.reward, -1)), gamma * gae.value[steps]
    noise, size = rms(np.nan_to_num(rises[gae.steps])), np.median(abs(future))
    if size < 3 * noise:
        raise CannotTell("time limits, whose values are too small to tell from rewards")
    if abs(np.median(rises[steps] * np.sign(future))) < min(0.1 * size, 3 * noise + gae.tolerance):
        return Verdict(
            "time limits count as terminations",
            alarm="time_limit_as_terminal",
            message="The advantages of truncated steps have no bootstrap, as if the episode had terminated. "
            "Many good baselines do this, but it biases values unless the policy can see the time. To mend "
            "it, bootstrap there from the final observation's value.",
        )
    miss = np.median(abs(rises[steps] - future))
    # An env that pays nothing on the way may pay anything at its time limit.
    if miss > 3 * (noise + rms(gae.value_changes)) + gae.tolerance and gae.reward[gae.steps].any():
        return departs(
            f"At time limits there is no bootstrap, and the reward rises by {np.median(rises[steps]):.4g}, "
            f"where γV is {np.median(future):.4g}. Unless the env pays that, add γ × the final value."
        )
    if miss < np.median(abs(rises[steps])):
        return matches("γV is in the reward at time limits, so true returns need the env's own reward")
    return None


def _leak(gae: Recursion, steps: np.ndarray) -> Verdict | None:
    """Look for the next episode's advantages in those of truncated steps, whatever they bootstrap from."""
    if steps.sum() < 12:
        return None
    terms = (gae.next_advantage, gae.value, gae.reward)
    line = fit(gae.advantage[steps], *(term[steps] for term in terms), 1)
    if not line.weights[0] > 0.1 + 10 * line.sensitivities[0] * (rms(line.residual) + gae.rounding):
        return None
    return departs(
        f"The advantages of {steps.sum()} truncated steps hold {line.weights[0]:.3g} × the first advantage "
        "of the next episode. Cut the recursion at time limits too."
    )


def at_last_step(update: Update) -> Verdict | None:
    """Use that the value after the rollout, though not given, is near the last and seldom equal to any."""
    if not isinstance(gae := _fitted(update), Recursion):
        return None
    steps = update.going & np.isfinite(gae.reward)
    steps[:-1] = False
    if steps.sum() < _LEAST_ENDS:
        return None
    near, change = gae.also(steps, gae.value), np.median(gae.value_changes)
    if (wrong := gae.also(steps, 0)).beats(near):
        fault = "of each rollout's last step have no bootstrap, although the episode goes on"
        return _named(update, fault, _LAST, wrong, near, gae)
    # Only at first, since a solved task may repeat itself with the rollout's period.
    if update.index < 4 and (wrong := gae.also(steps, gae.value[0])).beats(near):
        fault = "of each rollout's last step bootstrap from its first value"
        return _named(update, fault, _LAST, wrong, near, gae)
    if 100 * (near.fit.error + near.rounding) < change and steps.sum() > _LEAST_ENDS:
        return departs(
            f"The advantages of each rollout's last step bootstrap from that step's own value, to within "
            f"{near.fit.error:.2g}, where values change by {change:.2g} in a step. {_LAST}",
            "advantage_mismatch",
        )
    # A few bootstraps of exactly 0 show a mask that is wrong at this step alone.
    is_cut = (abs(gae.bootstraps) < gae.rounding) & (abs(gae.value) > 100 * gae.rounding) & steps
    if gae.bootstraps_nearby[steps].mean() < 0.5 or (is_cut & ~gae.bootstraps_nearby).any():
        example = f"The last step's bootstrap is far from its value. {_example(update, near, gae)} {_LAST}"
        return departs(example, is_final=bool(is_cut.any()))
    return matches()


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
