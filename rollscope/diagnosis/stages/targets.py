"""The stage `targets`: the value target G follows from the advantage A and the value V."""

from dataclasses import replace

import numpy as np

from rollscope.diagnosis.stages.fits import fit, precision
from rollscope.diagnosis.stages.recursion import LEAST_STEPS, Recursion, with_usual_rewards
from rollscope.diagnosis.stages.update import Update, shifted
from rollscope.diagnosis.stages.verdicts import Verdicts, departs, matches, not_judged

_FIX = "The critic then learns no returns. Use value_target = value + advantage."


def judge(update: Update) -> Verdicts:
    if missing := update.lacks("Rollout.value", "Rollout.value_target"):
        yield not_judged(f"pass {missing}")
        return
    if _has_standardised_gap(update) and update.earlier and _has_standardised_gap(update.earlier):
        yield departs(
            "value_target − value had a variance of 1 in one update after another, so the targets were built "
            "from normalised advantages and the critic learns no returns. Add the raw advantages to the "
            "values, and normalise only those that the actor's loss uses.",
            "value_target_mismatch",
        )
        return
    valid = update.rollout["valid"]
    if update.lacks("Rollout.advantage") or valid.sum() < LEAST_STEPS:
        yield not_judged("pass Rollout.advantage" if update.lacks("Rollout.advantage") else "too few steps")
        return
    advantage, value, target = (
        update.rollout[field][valid] for field in ("advantage", "value", "value_target")
    )
    tolerance = (4 * precision(advantage, value, target) + 1e-5) * (abs(value) + abs(target)).max()
    errors = abs(target - value - advantage)
    scaled = fit(target, advantage, value, 1)
    is_sum = scaled.error <= tolerance and (scaled.weights > 3 * tolerance * scaled.doubts)[:2].all()
    worst = errors.argmax()
    example = (
        f"For {update.place(*np.argwhere(valid)[worst])}, A + V is {advantage[worst]:.4g} + "
        f"{value[worst]:.4g} = {advantage[worst] + value[worst]:.4g}, but the target is {target[worst]:.4g}."
    )

    if errors.max() <= tolerance:
        yield matches("A + V")
    elif _is_one_step_ahead(update):
        yield matches("λ-returns G, with A = r + γ·G′ − V as in brax")
    elif abs(target - advantage).max() <= tolerance:
        yield departs(
            f"The value targets are the advantages alone. {example} {_FIX}", "value_target_mismatch"
        )
    elif abs(target - value + advantage).max() <= tolerance:
        yield departs(
            f"The value targets are the values minus the advantages. {example} {_FIX}",
            "value_target_mismatch",
        )
    elif abs(target - value).max() <= tolerance:
        yield departs(
            f"The value targets are the values themselves. {example} {_FIX}", "value_target_mismatch"
        )
    elif is_sum and _is_normalised(update, *scaled.weights):
        yield matches("A + V, of which the advantages or the targets are normalised")
    elif returns := _returns(update):
        yield matches(returns)
    else:
        yield departs(f"The value targets are neither A + V nor returns. {example}")


def raw_advantage(update: Update) -> np.ndarray | None:
    """Find the advantages that should follow GAE. The targets hold them if the loop's own are derived."""
    value, target, advantage = map(update.rollout.get, ("value", "value_target", "advantage"))
    if value is None or target is None:
        return None if value is None else advantage
    is_derived = advantage is None or _is_standardised(update, "advantage") or _is_one_step_ahead(update)
    return target - value if is_derived else advantage


def variance(update: Update, name: str) -> float:
    """Give a variance over the whole rollout, or NaN if the loop lacks that field."""
    mean, square = (float(update.rollout.get(key, np.nan)) for key in (f"mean_{name}", f"mean_{name}²"))
    return square - mean**2


def _distance_from_unit(update: Update, name: str) -> float:
    """Measure how far a variance is from 1, by whichever of the two usual definitions is nearer."""
    found, count = variance(update, name), max(float(update.rollout.get("count", 1)), 1)
    return min(abs(found - 1), abs(found - 1 + 1 / count))


def _is_standardised(update: Update, name: str) -> bool:
    return _distance_from_unit(update, name) < 2e-3


def _has_standardised_gap(update: Update) -> bool:
    """Targets that are themselves standardised are a choice, and look alike while the values are near 0."""
    is_the_gap = _distance_from_unit(update, "value_target") > 3 * _distance_from_unit(update, "gap")
    return _is_standardised(update, "gap") and is_the_gap


def _is_normalised(update: Update, of_advantage: float, of_value: float, offset: float) -> bool:
    """Tell whether the weights of G = a·A + b·V + c are those of a change of units, and not of a slip."""
    is_gap_scaled = abs(of_value - 1) < 1e-3 and abs(offset) < 1e-4
    return _is_standardised(update, "advantage") or not is_gap_scaled or of_advantage < 0.5


def _is_one_step_ahead(update: Update) -> bool:
    """Tell whether A + V = c·r + γ·G′, which for λ < 1 sets brax's advantages apart from GAE."""
    gae = Recursion.within_episodes(update, update.rollout["advantage"])
    following = shifted(update.rollout["value_target"], 1)
    ahead = replace(gae, next_value=following, next_advantage=np.zeros_like(following))
    return bool(gae.steps.sum() >= LEAST_STEPS) and ahead.beats(gae)


def _returns(update: Update) -> str:
    """Name the returns that the targets are, if they have a recursion of their own."""
    plain = Recursion.within_episodes(update, update.rollout["value_target"] - update.rollout["value"])
    if plain.steps.sum() < LEAST_STEPS or not (own := with_usual_rewards(plain)[1]).holds:
        return ""
    scale, gamma, decay = own.fit.weights
    if scale < -own.doubts[0] or not -0.01 < decay < gamma + 0.01 < 1.02:
        return ""
    return (
        "Monte-Carlo returns" if decay > 0.999 * gamma else f"λ-returns, λ = {abs(round(decay / gamma, 3)):g}"
    )
