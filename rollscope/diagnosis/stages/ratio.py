"""The stage `ratio`: it is new ÷ old, which is 1 before the first step and moves afterwards."""

import numpy as np

from rollscope.diagnosis.stages.fits import precision, rms
from rollscope.diagnosis.stages.update import Update
from rollscope.diagnosis.stages.verdicts import Verdicts, departs, matches, not_judged

_EARLY = 16
"""After this many updates, a policy may be so sure of itself that it stands still, or that rounding shows."""
_UNTRACED = "which way round it is, which needs Minibatch.log_prob and rows that value_target traces"


def judge(update: Update) -> Verdicts:
    if missing := update.lacks("Minibatch.log_ratio"):
        yield not_judged(f"pass {missing}")
        return
    if update.index < _EARLY:
        yield from _starts_at_one(update)
        yield from _moves(update)
    if update.lacks("Minibatch.log_prob", "Rollout.log_prob"):
        yield not_judged(_UNTRACED)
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
        yield not_judged(_UNTRACED)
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
        yield departs(
            f"The ratio is old ÷ new, so the loss makes good actions rarer. {example} Subtract the old "
            "log-probability from the new one.",
            "ratio_mismatch",
        )
    else:
        yield departs(f"The ratio is not new ÷ old. {example}")
