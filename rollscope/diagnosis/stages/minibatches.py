"""The stages `sampling` and `normalisation`: minibatches are this rollout's rows and advantages."""

import numpy as np

from rollscope.diagnosis.sample import Arrays
from rollscope.diagnosis.stages.fits import correlation, fit, precision
from rollscope.diagnosis.stages.settings import against_config
from rollscope.diagnosis.stages.targets import has_normalised_advantage
from rollscope.diagnosis.stages.update import Update
from rollscope.diagnosis.verdicts import CannotTell, Verdict, departs, matches

_LEAST_ROWS = 16
_FIX = "Flatten and shuffle every array of the batch in the same way."


def whole_rows(update: Update) -> Verdict:
    update.require("Rollout.value_target", "Minibatch.value_target")
    if not (first := update.first):
        raise CannotTell("the first gradient step was skipped")
    fresh, stale = (_traced(each, first).size if each else 0 for each in (update, update.earlier))
    if stale > _LEAST_ROWS + 2 * fresh:
        return departs(
            f"{stale} rows of the first minibatch have the value targets of an earlier rollout. Check that "
            "each update learns from the rollout that it has just collected."
        )
    # Before any gradient step, a row's value is the one that the rollout holds for it.
    values = update.looked_up(first, "value")
    if "value" in first and (known := np.isfinite(values)).sum() >= 2 * _LEAST_ROWS:
        is_varied = values[known].std() > 0.02 * abs(values[known]).mean()  # or rounding hides the link
        if is_varied and (link := correlation(first["value"][known], values[known])) < 0.5:
            row = np.nanargmax(abs(first["value"] - values))
            return departs(
                "The advantages and targets in the loss belong to other samples than the observations. The "
                f"row with the target {first['value_target'][row]:.4g} has the value {values[row]:.4g} in "
                f"the rollout, and {first['value'][row]:.4g} before any gradient step (a correlation of "
                f"{link:.2f}). {_FIX}",
                "actor_loss_mismatch" if link < 4 / np.sqrt(known.sum()) else None,
            )
    raw, used = _advantage_pairs(update)
    if raw.size >= 2 * _LEAST_ROWS and abs(link := correlation(raw, used)) < 0.5:
        return departs(
            "The advantages in the loss belong to other samples: in the first minibatch, their correlation "
            f"with those that the rollout holds for the same rows is {link:.2f}. {_FIX}",
            "actor_loss_mismatch",
        )
    if fresh < _LEAST_ROWS:
        raise CannotTell("too few of the sampled rows can be told apart by their value targets")
    return matches("minibatches are whole rows of this rollout")


def _traced(update: Update, rows: Arrays) -> np.ndarray:
    """Give the value targets of those rows that the sample of the rollout holds."""
    targets = update.looked_up(rows, "value_target")
    return targets[np.isfinite(targets)]


def coverage(update: Update) -> Verdict | None:
    """Use that an epoch takes no row twice, so that its targets add up to those of the rollout."""
    if update.agent or _traced(update, update.first).size < _LEAST_ROWS:
        return None
    rows, sizes, means = update.moment("count"), update.steps["count"], update.steps["mean_value_target"]
    steps = int(np.searchsorted(np.cumsum(sizes), rows, side="right"))
    if len(within := [_traced(update, each.arrays) for each in update.minibatches if each.step < steps]) < 2:
        return None
    found = np.concatenate(within)
    repeats, taken = found.size - np.unique(found).size, sizes[:steps].sum()
    mean, wanted = sizes[:steps] @ means[:steps] / taken, update.moment("mean_value_target")
    tolerance = 1e-4 * np.sqrt(update.moment("mean_value_target²"))
    if taken == rows and abs(mean - wanted) <= tolerance and repeats <= 0.02 * found.size:
        return matches(f"an epoch of {steps} covers it once")
    if taken < rows and repeats <= 3 + 0.02 * found.size:  # it stopped early, or dropped a remainder
        return matches()
    return departs(
        f"An epoch does not cover the rollout once. {repeats} of {found.size} sampled rows come twice in the "
        f"first {len(within)} minibatches, and the first {steps} have a mean target of {mean:.5g} where the "
        f"rollout has {wanted:.5g}. Cut the minibatches from one permutation of all rows."
    )


def _advantage_pairs(update: Update) -> tuple[np.ndarray, np.ndarray]:
    """Pair the rollout's advantages with those in the first loss, for the rows that can be traced."""
    rows, rollout = update.minibatches[0].arrays, update.rollout
    raw, old_value = update.looked_up(rows, "advantage"), rows.get("old_value", update.first.get("value"))
    is_sparse = np.isfinite(raw).sum() < 2 * _LEAST_ROWS
    if is_sparse and old_value is not None and rollout.keys() >= {"value", "value_target", "advantage"}:
        # Most rows of a large rollout are not in the sample, but G − V gives their advantages back.
        gaps = rollout["value_target"] - rollout["value"]
        is_exact = gaps.std() > (1e-4 if "old_value" in rows else 0.1) * abs(old_value).mean()
        if is_exact and np.allclose(gaps, rollout["advantage"], atol=1e-3 * gaps.std()):
            raw = rows["value_target"] - old_value
    known = np.isfinite(raw) & ("advantage" in rows)
    return raw[known], rows.get("advantage", raw)[known]


def normalisation(update: Update) -> Verdict:
    update.require("Rollout.advantage", "Minibatch.advantage", "Minibatch.value_target")
    raw, used = _advantage_pairs(update)
    if raw.size < _LEAST_ROWS or not raw.std() > 1e-4 * abs(raw).max():
        raise CannotTell("too few rows can be traced to the rollout; pass Minibatch.old_value")
    if abs(correlation(raw, used)) < 0.5:
        raise CannotTell("the advantages in the loss belong to other rows")
    # Two rows may share a target by chance, so the worst tenth is left out.
    errors = abs(fit(used, raw, 1).residual)
    kept = errors <= np.quantile(errors, 0.9)
    if not raw[kept].std() > 1e-4 * abs(raw).max():
        raise CannotTell("nearly all advantages are equal")
    line = fit(used[kept], raw[kept], 1)
    (slope, offset), margin = line.weights, 0.002 + 4 * precision(raw, used)
    means = update.steps["mean_advantage"]
    deviations = np.sqrt(update.steps["mean_advantage²"] - means**2)
    mean, deviation = means[0], deviations[0]
    row = np.argmax(abs(raw - raw.mean()) * kept)
    example = f"An advantage of {raw[row]:.4g} in the rollout is {used[row]:.4g} in the first minibatch."

    if line.error > 0.1 * deviation + margin * abs(used).max():
        return departs(
            f"The advantages in the loss are no scaled and shifted copy of the rollout's. {example}"
        )
    if slope <= 0:
        return departs(
            f"The advantages in the loss have the wrong sign, or none. {example} Subtract their mean from "
            "them, and divide by their standard deviation.",
            "actor_loss_mismatch",
        )
    # One large minibatch of a normalised rollout may come as near to 0 and 1 by chance, but not most of them.
    is_unit = (abs(means) <= margin) & (abs(deviations - 1) <= margin + 1 / update.steps["count"])
    is_unscaled, is_unshifted = abs(slope - 1) <= margin, abs(offset) <= margin * deviation
    spread = slope * np.sqrt(update.variance("advantage"))
    is_gap = abs(spread**2 / update.variance("gap") - 1) <= margin and not is_unscaled
    if is_unit.mean() > 0.75:
        formula = "by minibatch"
    elif is_unscaled and is_unshifted:
        formula = "by rollout" if has_normalised_advantage(update) else "none"
    elif is_gap and not abs(spread - 1) <= margin:
        formula = "none"
    elif is_unshifted and not (abs(spread - 1) <= margin and abs(update.moment("mean_advantage")) <= margin):
        formula = f"scaled by {slope:.3g}, and not centred"
    elif abs(spread - 1) < 0.25 and abs(mean) < 0.5 and not is_unscaled:
        formula = "by rollout"
    elif is_unscaled and abs(mean) < 0.25 * deviation:
        formula = "centred, and not scaled"
    else:
        return departs(
            f"The advantages in the loss are {slope:.3g} × the rollout's {offset:+.3g}, which gives them a "
            f"mean of {mean:.3g} and a standard deviation of {deviation:.3g}, in place of 0 and 1. {example}"
        )
    is_raw = formula.endswith(("none", "not scaled")) and abs(deviation - 1) > 0.25
    contradiction = against_config(update, "normalisation", False, margin=0) if is_raw else None
    return contradiction or matches(formula)
