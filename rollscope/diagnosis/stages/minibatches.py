"""The stages `sampling` and `normalisation`: minibatches are this rollout's rows and advantages."""

import numpy as np

from rollscope.diagnosis.sample import Arrays
from rollscope.diagnosis.stages.fits import correlation, fit, precision
from rollscope.diagnosis.stages.targets import variance
from rollscope.diagnosis.stages.update import Rows, Update
from rollscope.diagnosis.stages.verdicts import Verdicts, departs, matches, not_judged

_LEAST_ROWS = 16
_FIX = "Flatten and shuffle every array of the batch in the same way."


def judge_sampling(update: Update) -> Verdicts:
    if missing := update.lacks("Rollout.value_target", "Minibatch.value_target"):
        yield not_judged(f"pass {missing}")
        return
    if not update.first:
        yield not_judged("the first gradient step was skipped")
        return
    if update.earlier and _found(update.earlier, update.first) > _LEAST_ROWS + 2 * _found(
        update, update.first
    ):
        yield departs(
            f"{_found(update.earlier, update.first)} rows of the first minibatch have the value targets of "
            "an earlier rollout. Check that each update learns from the rollout that it has just collected."
        )
        return
    if problems := list(_kept_together(update)):
        yield from problems
    elif _found(update, update.first) >= _LEAST_ROWS:
        yield matches("minibatches are whole rows of this rollout")
        yield from _coverage(update)
    else:
        yield not_judged("too few of the sampled rows can be told apart by their value targets")


def _found(update: Update, rows: Arrays) -> int:
    return int(np.isfinite(update.looked_up(rows, "value_target")).sum())


def _kept_together(update: Update) -> Verdicts:
    """Before any gradient step, a row's value is the one that the rollout holds for it."""
    first = update.first
    values = update.looked_up(first, "value")
    known = np.isfinite(values)
    if "value" in first and known.sum() >= 2 * _LEAST_ROWS:
        is_varied = values[known].std() > 0.02 * abs(values[known]).mean()  # or rounding hides the link
        if is_varied and (link := correlation(first["value"][known], values[known])) < 0.5:
            row = np.nanargmax(abs(first["value"] - values))
            yield departs(
                "The advantages and targets in the loss belong to other samples than the observations. The "
                f"row with the target {first['value_target'][row]:.4g} has the value {values[row]:.4g} in "
                f"the rollout, and {first['value'][row]:.4g} before any gradient step (a correlation of "
                f"{link:.2f}). {_FIX}",
                "actor_loss_mismatch" if link < 4 / np.sqrt(known.sum()) else None,
            )
            return
    raw, used = _advantage_pairs(update, update.minibatches[0])
    if raw.size >= 2 * _LEAST_ROWS and abs(link := correlation(raw, used)) < 0.5:
        yield departs(
            "The advantages in the loss belong to other samples: in the first minibatch, their correlation "
            f"with those that the rollout holds for the same rows is {link:.2f}. {_FIX}",
            "actor_loss_mismatch",
        )


def _coverage(update: Update) -> Verdicts:
    """An epoch takes no row twice, so its targets add up to those of the rollout."""
    rows, sizes, means = (
        float(update.rollout["count"]),
        update.steps["count"],
        update.steps["mean_value_target"],
    )
    steps = int(np.searchsorted(np.cumsum(sizes), rows, side="right"))
    within = [each.arrays for each in update.minibatches if each.step < steps]
    if update.is_pooled or len(within) < 2:
        return
    found = np.concatenate([update.looked_up(each, "value_target") for each in within])
    found = found[np.isfinite(found)]
    repeats = found.size - np.unique(found).size
    total, wanted = sizes[:steps] @ means[:steps], rows * float(update.rollout["mean_value_target"])
    tolerance = 1e-4 * rows * np.sqrt(update.rollout["mean_value_target²"])
    is_complete = sizes[:steps].sum() == rows
    if is_complete and abs(total - wanted) <= tolerance and repeats <= 0.02 * found.size:
        yield matches(f"an epoch of {steps} covers it once", "epochs")
    elif repeats > 3 + 0.02 * found.size or is_complete:
        yield departs(
            f"An epoch does not cover the rollout once. {repeats} of {found.size} sampled rows come twice "
            f"in the first {len(within)} minibatches, and the first {steps} have a mean target of "
            f"{total / sizes[:steps].sum():.5g} where the rollout has {wanted / rows:.5g}. Cut the "
            "minibatches from one permutation of all rows."
        )


def _advantage_pairs(update: Update, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Pair the rollout's advantages with those in the loss, for the rows that can be traced."""
    arrays, rollout = rows.arrays, update.rollout
    if "advantage" not in arrays or update.lacks("Rollout.advantage", "Minibatch.value_target"):
        return np.zeros(0), np.zeros(0)
    raw = update.looked_up(arrays, "advantage")
    old_value = arrays.get("old_value", arrays.get("value") if rows.step == 0 else None)
    if (
        np.isfinite(raw).sum() < 2 * _LEAST_ROWS
        and old_value is not None
        and rollout.keys() >= {"value", "value_target"}
    ):
        # Most rows of a large rollout are not in the sample, but G − V gives their advantages back.
        gaps = rollout["value_target"] - rollout["value"]
        is_exact = "old_value" in arrays or gaps.std() > 0.1 * abs(old_value).mean()
        if is_exact and np.allclose(gaps, rollout["advantage"], atol=1e-3 * gaps.std()):
            raw = arrays["value_target"] - old_value
    return raw[np.isfinite(raw)], arrays["advantage"][np.isfinite(raw)]


def judge_normalisation(update: Update) -> Verdicts:
    if missing := update.lacks("Rollout.advantage", "Minibatch.advantage", "Minibatch.value_target"):
        yield not_judged(f"pass {missing}")
        return
    rows = update.minibatches[0]
    raw, used = _advantage_pairs(update, rows)
    if raw.size < _LEAST_ROWS or not raw.std() > 1e-4 * abs(raw).max():
        yield not_judged("too few rows can be traced to the rollout; pass Minibatch.old_value")
        return
    if abs(correlation(raw, used)) < 0.5:
        yield not_judged("the advantages in the loss belong to other rows")
        return
    # Two rows may share a target by chance, so the worst tenth is left out.
    errors = abs(fit(used, raw, 1).residual)
    kept = errors <= np.quantile(errors, 0.9)
    line = fit(used[kept], raw[kept], 1)
    (slope, offset), margin = line.weights, 0.002 + 4 * precision(raw, used)
    mean = rows.numbers["mean_advantage"]
    deviation = np.sqrt(rows.numbers["mean_advantage²"] - mean**2)
    is_centred, is_unscaled = abs(mean) <= margin * deviation, abs(slope - 1) <= margin
    is_unshifted = abs(offset) <= margin * deviation
    is_gap = (
        abs(slope**2 * variance(update, "advantage") / variance(update, "gap") - 1) <= margin < abs(slope - 1)
    )
    row = np.argmax(abs(raw - raw.mean()) * kept)
    example = f"An advantage of {raw[row]:.4g} in the rollout is {used[row]:.4g} in the first minibatch."

    if line.error > 0.1 * deviation + margin * abs(used).max():
        yield departs(
            f"The advantages in the loss are no scaled and shifted copy of the rollout's. {example}"
        )
    elif slope <= 0:
        yield departs(
            f"The advantages in the loss have the wrong sign, or none. {example} Subtract their mean from "
            "them, and divide by their standard deviation.",
            "actor_loss_mismatch",
        )
    elif is_centred and abs(deviation - 1) <= margin + 1 / rows.numbers["count"]:
        yield matches("by minibatch")
    elif (is_unscaled and is_unshifted) or is_gap:
        yield matches("none")
    elif is_unshifted:
        yield matches(f"scaled by {slope:.3g}, and not centred")
    elif abs(slope * np.sqrt(variance(update, "advantage")) - 1) < 0.25 and abs(mean) < 0.5:
        yield matches("by rollout")
    elif is_unscaled and abs(mean) < 0.25 * deviation:
        yield matches("centred, and not scaled")
    else:
        yield departs(
            f"The advantages in the loss are {slope:.3g} × the rollout's {offset:+.3g}, which gives them a "
            f"mean of {mean:.3g} and a standard deviation of {deviation:.3g}, in place of 0 and 1. {example}"
        )
