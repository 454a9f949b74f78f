"""The stage `targets`: the value target G follows from the advantage A and the value V."""

from dataclasses import replace

import numpy as np

from rollscope.diagnosis.stages.fits import fit, precision
from rollscope.diagnosis.stages.recursion import LEAST_STEPS, Recursion
from rollscope.diagnosis.stages.update import Update, shifted
from rollscope.diagnosis.verdicts import CannotTell, Verdict, departs, matches

_LARGEST_EPSILON = 2e-5  # loops add 1e-8 to 1e-5 to the deviation by which they divide


def formula(update: Update) -> Verdict:
    update.require("Rollout.value", "Rollout.value_target")
    if update.earlier and _has_standardised_gap(update.earlier) and _has_standardised_gap(update):
        return departs(
            "value_target − value had a variance of 1 in one update after another, so the targets were built "
            "from normalised advantages and the critic learns no returns. Add the raw advantages to the "
            "values, and normalise only those that the actor's loss uses.",
            "value_target_mismatch",
        )
    update.require("Rollout.advantage")
    if (valid := update.rollout["valid"]).sum() < LEAST_STEPS:
        raise CannotTell("too few steps")
    advantage, value, target = (update.rollout[key][valid] for key in ("advantage", "value", "value_target"))
    size = (abs(value) + abs(target)).max()
    tolerance = (4 * precision(advantage, value, target) + 1e-5) * size
    errors = abs(target - value - advantage)
    if errors.max() <= tolerance:
        return matches("A + V")
    if _is_one_step_ahead(update):
        return matches("λ-returns G, with A = r + γ·G′ − V as in brax")
    if has_normalised_advantage(update) and 0 < abs(target - value).max() <= tolerance:
        raise CannotTell("the advantages are normalised, and the targets are within rounding of the values")

    worst = errors.argmax()
    example = (
        f"For {update.place(*np.argwhere(valid)[worst])}, A + V is {advantage[worst]:.4g} + "
        f"{value[worst]:.4g} = {advantage[worst] + value[worst]:.4g}, but the target is {target[worst]:.4g}."
    )
    for fault, wrong in {
        "the advantages alone": advantage,
        "the values minus the advantages": value - advantage,
        "the advantages minus the values": advantage - value,
        "the values themselves": value,
    }.items():
        if abs(target - wrong).max() <= (4 * precision(target) + 1e-5) * size:
            fix = "The critic then learns no returns. Use value_target = value + advantage."
            return departs(f"The value targets are {fault}. {example} {fix}", "value_target_mismatch")
    scaled = fit(target, advantage, value, 1)
    is_sum = scaled.error <= tolerance and (scaled.weights > 3 * tolerance * scaled.sensitivities)[:2].all()
    if is_sum and _is_normalised(update, *scaled.weights):
        return matches("A + V, of which the advantages or the targets are normalised")
    return _returns(update) or departs(f"The value targets are neither A + V nor returns. {example}")


def raw_advantage(update: Update) -> np.ndarray:
    """Find the advantages that should follow GAE. The targets hold them if the loop's own are derived."""
    rollout = update.rollout
    if "value" not in rollout or rollout.keys().isdisjoint(("advantage", "value_target")):
        raise CannotTell("pass Rollout.value, and advantage or value_target")
    if "value_target" in rollout and (
        "advantage" not in rollout or has_normalised_advantage(update) or _is_one_step_ahead(update)
    ):
        return rollout["value_target"] - rollout["value"]
    return rollout["advantage"]


def _distance_from_unit(update: Update, name: str) -> float:
    """Measure how far a variance is from 1, by whichever of the two usual definitions is nearer."""
    found, count = update.variance(name), max(update.moment("count"), 1)
    return min(abs(found - 1), abs(found - 1 + 1 / count))


def _is_standardised(update: Update, name: str) -> bool:
    return _distance_from_unit(update, name) < 2e-3


def has_normalised_advantage(update: Update) -> bool:
    """Tell whether A is standardised. Once G − V is as small as the divisor's ε, its variance is under 1."""
    spread, raw_spread = np.sqrt(update.variance("advantage")), np.sqrt(abs(update.variance("gap")))
    is_centred = abs(update.moment("mean_advantage")) < 1e-3 * spread
    is_shrunk = is_centred and raw_spread / (raw_spread + _LARGEST_EPSILON) <= spread < 1
    return _is_standardised(update, "advantage") or bool(is_shrunk)


def _has_standardised_gap(update: Update) -> bool:
    """Test G − V. Standardised targets are a choice, and look alike while the values are near 0."""
    is_the_gap = _distance_from_unit(update, "value_target") > 3 * _distance_from_unit(update, "gap")
    return _is_standardised(update, "gap") and is_the_gap


def _is_normalised(update: Update, of_advantage: float, of_value: float, offset: float) -> bool:
    """Tell whether the weights of G = a·A + b·V + c are those of a change of units, and not of a slip."""
    is_gap_scaled = abs(of_value - 1) < 1e-3 and abs(offset) < 1e-4
    return has_normalised_advantage(update) or not is_gap_scaled or of_advantage < 0.5


def _is_one_step_ahead(update: Update) -> bool:
    """Tell whether A + V = c·r + γ·G′, which for λ < 1 sets brax's advantages apart from GAE."""
    gae = Recursion.within_episodes(update, update.rollout["advantage"])
    following = shifted(update.rollout["value_target"], 1)
    ahead = replace(gae, next_value=following, next_advantage=np.zeros_like(following))
    return ahead.beats(gae)


def _returns(update: Update) -> Verdict | None:
    """Name the returns that the targets are, if they have a recursion of their own."""
    plain = Recursion.within_episodes(update, update.rollout["value_target"] - update.rollout["value"])
    if plain.steps.sum() < LEAST_STEPS or not ((own := plain.with_usual_rewards()).holds and own.is_in_range):
        return None
    _, gamma, decay = own.fit.weights
    lam = abs(round(decay / gamma, 3))
    return matches("Monte-Carlo returns" if lam >= 0.999 else f"λ-returns, λ = {lam:g}")
