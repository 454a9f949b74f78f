"""The stage `ratio`: it is new ÷ old, which is 1 before the first step and moves afterwards."""

import numpy as np

from rollscope.diagnosis.stages.fits import precision, rms
from rollscope.diagnosis.stages.update import Update
from rollscope.diagnosis.verdicts import CannotTell, Verdict, departs, matches

_EARLY = 16
"""After this many updates, a policy may be so sure of itself that it stands still, or that rounding shows."""


def starts_at_one(update: Update) -> Verdict | None:
    update.require("Minibatch.log_ratio")
    if update.index >= _EARLY or not update.first:
        return None
    log_ratio, rollout = update.first["log_ratio"], update.rollout
    log_prob = rollout["log_prob"][rollout["valid"]] if "log_prob" in rollout else np.ones(1)
    if rms(log_ratio) <= 0.01 + 0.05 * log_prob.std() + precision(log_prob, log_ratio) * abs(log_prob).mean():
        return matches("1 before the first step")
    return departs(
        "Before any gradient step the ratio must be 1, but one row has "
        f"{np.exp(log_ratio[abs(log_ratio).argmax()]):.4g}, and the log-ratio's usual size is "
        f"{rms(log_ratio):.2g}. The network, its inputs or the actions differ between acting and learning."
    )


def moves(update: Update) -> Verdict | None:
    update.require("Minibatch.log_ratio")
    step, last, _ = update.minibatches[-1]
    if update.steps["mean_log_ratio²"].max() > 1e-13:
        return matches()
    if update.index >= _EARLY or not step or "value" not in last:
        return None
    if not (abs(last["value"] - update.looked_up(last, "value")) > 1e-3 * abs(last["value"])).any():
        return None
    return departs(
        f"The ratio was still 1 after {step} gradient steps that changed the values. Either the actor gets "
        "no gradient, or the old log-probabilities are computed anew at each step."
    )


def is_new_over_old(update: Update) -> Verdict:
    update.require("Minibatch.log_ratio")
    update.require("Minibatch.log_prob", "Rollout.log_prob", to="tell which way round it is")
    last = update.minibatches[-1].arrays
    old = update.looked_up(last, "log_prob")
    new, found, old = (each[np.isfinite(old)] for each in (last["log_prob"], last["log_ratio"], old))
    if old.size < 8:
        raise CannotTell("which way round it is, since value_target traces too few rows to the rollout")
    tolerance = (1e-5 + 2 * precision(new, old, found)) * np.maximum(abs(old), 1)
    if (abs(new - old - found) <= tolerance).mean() > 0.9:
        return matches("new ÷ old")
    row = np.argsort(abs(new - old - found))[-1 - len(old) // 10]
    example = (
        f"A row of the last minibatch has the log-probability {new[row]:.5g}, and {old[row]:.5g} in the "
        f"rollout. That gives a log-ratio of {new[row] - old[row]:.4g}, but the loss has {found[row]:.4g}."
    )
    if (abs(old - new - found) <= tolerance).mean() > 0.9:
        return departs(
            f"The ratio is old ÷ new, so the loss makes good actions rarer. {example} Subtract the old "
            "log-probability from the new one.",
            "ratio_mismatch",
        )
    return departs(f"The ratio is not new ÷ old. {example}")
