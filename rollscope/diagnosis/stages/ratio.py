"""The stage `ratio`: it is new ÷ old, which is 1 before the first step, moves afterwards, and averages 1."""

import numpy as np

from rollscope.diagnosis.stages.fits import precision, rms
from rollscope.diagnosis.stages.update import Update
from rollscope.diagnosis.stages.verdicts import Verdicts, departs, matches, not_judged

_EARLY = 16
"""After this many updates, a policy may be so sure of itself that it stands still, or that rounding shows."""
_INVERTED = "so the loss makes good actions rarer. Subtract the old log-probability from the new one."


def judge(update: Update) -> Verdicts:
    if missing := update.lacks("Minibatch.log_ratio"):
        yield not_judged(f"pass {missing}")
        return
    if update.index < _EARLY:
        yield from _starts_at_one(update)
        yield from _moves(update)
    if update.lacks("Minibatch.log_prob", "Rollout.log_prob"):
        yield from _averages_one(update)
    else:
        yield from _is_new_over_old(update)


def _starts_at_one(update: Update) -> Verdicts:
    if not update.first:
        return
    log_ratio = update.first["log_ratio"]
    log_prob = (
        update.rollout["log_prob"][update.rollout["valid"]] if "log_prob" in update.rollout else np.ones(1)
    )
    rounding = 0.01 + 0.05 * log_prob.std() + precision(log_prob, log_ratio) * abs(log_prob).mean()
    if rms(log_ratio) <= rounding:
        yield matches("1 before the first step", "start")
    else:
        yield departs(
            "Before any gradient step the ratio must be 1, but one row has "
            f"{np.exp(log_ratio[abs(log_ratio).argmax()]):.4g}, and the log-ratio's usual size is "
            f"{rms(log_ratio):.2g}. The network, its inputs or the actions differ between acting and "
            "learning."
        )


def _moves(update: Update) -> Verdicts:
    last = update.minibatches[-1].arrays
    if update.sample.num_steps < 2 or update.steps["mean_log_ratio²"].max() > 1e-13 or "value" not in last:
        return
    if (abs(last["value"] - update.looked_up(last, "value")) > 1e-3 * abs(last["value"])).any():
        yield departs(
            f"The ratio was still 1 after {update.sample.num_steps - 1} gradient steps that changed the "
            "values. Either the actor gets no gradient, or the old log-probabilities are computed anew at "
            "each step."
        )


def _is_new_over_old(update: Update) -> Verdicts:
    last = update.minibatches[-1].arrays
    old = update.looked_up(last, "log_prob")
    new, found, old = (each[np.isfinite(old)] for each in (last["log_prob"], last["log_ratio"], old))
    if old.size < 8:
        yield from _averages_one(update)
        return
    tolerance = (1e-5 + 2 * precision(new, old, found)) * np.maximum(abs(old), 1)
    row = np.argsort(abs(new - old - found))[len(old) * 3 // 4]
    example = (
        f"A row of the last minibatch has the log-probability {new[row]:.5g}, and {old[row]:.5g} in the "
        f"rollout. That gives a log-ratio of {new[row] - old[row]:.4g}, but the loss has {found[row]:.4g}."
    )
    if (abs(new - old - found) <= tolerance).mean() > 0.9:
        yield matches("new ÷ old")
    elif (abs(old - new - found) <= tolerance).mean() > 0.9:
        yield departs(f"The ratio is old ÷ new, {_INVERTED} {example}", "ratio_mismatch")
    else:
        yield departs(f"The ratio is not new ÷ old. {example}")


def _averages_one(update: Update) -> Verdicts:
    """Over the old policy's draws, the log of new ÷ old averages −½ of its variance, and its inverse +½.

    A network that memorises its rows can raise that mean too, so this alone is no alarm.
    """
    scores = [_inversion(each) for each in (update.earlier, update) if each and "count" in each.rollout]
    if len(scores) == 2 and all(score > 0 for score in scores) and sum(scores) > 5:
        mean, square = (update.steps[name][-1] for name in ("mean_log_ratio", "mean_log_ratio²"))
        yield departs(
            f"The log-ratio averages {mean:+.2g} late in the update, where new ÷ old would give about "
            f"{-square / 2:+.2g}. The ratio seems to be old ÷ new, {_INVERTED}"
        )
    else:
        yield not_judged("which way round it is, which needs Minibatch.log_prob and value_target")


def _inversion(update: Update) -> float:
    """Count the standard errors by which the mean log-ratio is above 0, if it is near an inverse's."""
    mean, square = (update.steps[name] for name in ("mean_log_ratio", "mean_log_ratio²"))
    mean, square = mean[len(mean) // 2 :].mean(), square[len(square) // 2 :].mean()
    return float(mean / np.sqrt(square / update.rollout["count"])) if 0 < mean < 1.5 * square else 0.0
