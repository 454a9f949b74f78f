"""The stage `actor_loss`: it follows from the ratio and the advantages, and the entropy is a bonus."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rollscope.diagnosis.stages.fits import fit
from rollscope.diagnosis.stages.loss import (
    Formula,
    Loss,
    Share,
    left_out,
    shares_of_total,
    weighted,
    with_loss,
)
from rollscope.diagnosis.stages.settings import against_config, configured
from rollscope.diagnosis.stages.update import Rows, Update
from rollscope.diagnosis.verdicts import CannotTell, Verdict, departs, matches

_CLIP_RANGES = (0.05, 0.1, 0.15, 0.2, 0.25, 0.28, 0.3, 0.4, 0.5)


def _surrogate(
    rows: Rows, low: float | None = None, high: float | None = None, pick: np.ufunc = np.minimum
) -> np.ndarray:
    """Negate PPO's objective, by default with the minibatch's own clip range."""
    given = rows.numbers.get("clip_range", np.inf)
    ratio, advantage = np.exp(rows.arrays["log_ratio"]), rows.arrays["advantage"]
    clipped = ratio.clip(1 - (low or given), 1 + (high or low or given))
    return -pick(ratio * advantage, clipped * advantage)


def _dual_clip(rows: Rows, limit: float) -> np.ndarray:
    advantage = rows.arrays["advantage"]
    return np.where(advantage < 0, np.minimum(_surrogate(rows), -limit * advantage), _surrogate(rows))


def _crossed(rows: Rows) -> np.ndarray:
    """Pair each row's ratio with every advantage."""
    limit, advantage = rows.numbers.get("clip_range", np.inf), rows.arrays["advantage"]
    ratio, gain = np.exp(rows.arrays["log_ratio"]), np.maximum(advantage, 0).mean()
    setback = rows.numbers["mean_advantage"] - gain
    return -gain * np.minimum(ratio, 1 + limit) - setback * np.maximum(ratio, 1 - limit)


def _policy_gradient(update: Update, rows: Rows) -> np.ndarray:
    traced = update.looked_up(rows.arrays, "log_prob") + rows.arrays["log_ratio"]
    return -rows.arrays.get("log_prob", traced) * rows.arrays["advantage"]


_KL_ESTIMATORS: tuple[Formula, ...] = (
    lambda rows: np.expm1(rows.arrays["log_ratio"]) - rows.arrays["log_ratio"],
    lambda rows: rows.arrays["log_ratio"] ** 2,
    lambda rows: -rows.arrays["log_ratio"],
)


def _right_formulas(update: Update, given: float | None) -> Iterator[tuple[str, list[Formula]]]:
    """List the right formulas, each with any extra terms. A loop that gives a clip range must use it."""
    base = f"the clipped objective, ε = {given:.3g}" if given else "the objective, with no ratio clipped"
    yield base, [_surrogate]
    for limit in () if given else (*configured(update, "ε").values(), *_CLIP_RANGES):
        yield f"the clipped objective, ε = {limit:.3g}", [partial(_surrogate, low=limit)]
    for limit in (2, 3, 5, 10):
        yield f"{base}, with a dual clip at {limit}", [partial(_dual_clip, limit=limit)]
    for limit in _CLIP_RANGES if given else ():
        yield f"{base}, but {limit} above", [partial(_surrogate, high=limit)]
    for estimator in _KL_ESTIMATORS:
        yield f"{base}, with a KL penalty", [_surrogate, estimator]
    if "mean_entropy" in update.steps:
        yield f"{base}, with the entropy", [_surrogate, lambda rows: -np.array(rows.numbers["mean_entropy"])]
    yield "the plain policy gradient", [partial(_policy_gradient, update)]


def formula(update: Update) -> Verdict:
    update.require("Minibatch.log_ratio", "Minibatch.advantage")
    minibatches, given = with_loss(update, "actor"), update.minibatches[0].numbers.get("clip_range")
    mismatch = against_config(update, "ε", given, margin=0.05 * given) if given else None
    if verdict := left_out(update, "actor") or mismatch:
        return verdict
    moved = [rows for rows in minibatches if abs(rows.arrays["log_ratio"]).max() > 1e-4]
    if sum(rows.arrays["advantage"].any() for rows in moved) < 2:
        raise CannotTell("the policy hardly moves within an update")

    loss = Loss("actor", minibatches, _surrogate, lambda rows: -rows.numbers["mean_objective"])
    example = loss.example("The clipped objective, negated," if given else "The objective, negated,")
    is_unclipped = given and loss.weight(partial(_surrogate, low=np.inf))
    for words, terms in _right_formulas(update, given):
        if not (weight := loss.weight(*terms)):
            continue
        # A loop may log the objective in place of the loss. Its total shows that, or else the way it moves.
        share = shares_of_total(update).get("actor", Share())
        is_known = abs(share.weight) > share.margin
        is_reversed = share.weight * weight < 0 if is_known else weight < 0 and _goes_against(update)
        if is_reversed and not 0.95 < abs(weight) < 1.05 and not _goes_against(update):
            continue  # an odd weight may fit by chance
        if is_reversed:
            in_total = f" The total holds {share.weight:.3g} × that loss." * bool(is_known)
            return departs(
                f"The actor's loss has the wrong sign, so the optimiser makes good actions rarer. {example}"
                f"{in_total} Minimise the negative of the objective.",
                "actor_loss_mismatch",
            )
        if is_unclipped and terms == [_surrogate]:
            raise CannotTell("the objective fits, but no ratio has reached the clip range")
        return weighted(words, weight)

    if is_unclipped:
        return departs(f"The actor's loss is not clipped, although it gives a clip range. {example}")
    if loss.weight(partial(_surrogate, pick=np.maximum)):
        fault = "takes the maximum of the clipped and the plain objective, so nothing limits a step"
        fix = "Take the minimum, and then negate it."
    elif loss.weight(_crossed):
        fault = "pairs every ratio with every advantage, as when shapes (n,) and (n, 1) broadcast to (n, n)"
        fix = "Give both the same shape."
    elif not given and any(len(rows.arrays["advantage"]) < rows.numbers["count"] for rows in minibatches):
        raise CannotTell("pass Minibatch.clip_range")
    else:
        return departs(f"No right formula fits the actor's loss. {example}")
    return departs(f"The actor's loss {fault}. {example} {fix}", "actor_loss_mismatch")


def direction(update: Update) -> Verdict | None:
    if not (update.earlier and _goes_against(update.earlier) and _goes_against(update)):
        return None
    return departs(
        "In two updates, actions with higher advantages became less likely at almost every gradient step. "
        "Check the sign with which the actor's loss enters the total, and that of the advantages.",
        "actor_loss_mismatch",
    )


def _goes_against(update: Update) -> bool:
    """Tell whether the ratio falls where the advantage is high. Right gradient steps do the opposite."""
    # Once there is nothing left to learn, the way that the policy moves is chance.
    if update.index >= 8 or len(update.steps.get("mean_log_ratio·advantage", ())) < 4:
        return False
    steps = {name.removeprefix("mean_"): values[1:] for name, values in update.steps.items()}
    moves, gains = (steps[f"{name}²"] - steps[name] ** 2 for name in ("log_ratio", "advantage"))
    links = (steps["log_ratio·advantage"] - steps["log_ratio"] * steps["advantage"]) / np.sqrt(moves * gains)
    rows = min(steps["count"].sum(), float(update.rollout.get("count", steps["count"][0])))
    return bool(moves.max() > 1e-9 and (links < 0).mean() > 0.8 and np.nanmean(links) < -1.25 / np.sqrt(rows))


def entropy_bonus(update: Update) -> Verdict | None:
    """Find the entropy's weight in the total loss, or else in the regularization."""
    name, shares, entropy = "total", shares_of_total(update), update.entropies
    weight, margin = shares.get("entropy", Share())
    if "entropy" not in shares and "regularization" in update.steps and len(entropy) >= 4:
        name, line = "regularization", fit(update.steps["regularization"], entropy)
        is_exact = (
            line.error < 0.05 * np.ptp(update.steps[name]) and np.ptp(entropy) > 1e-5 * abs(entropy).max()
        )
        # A weight of 1 is the entropy itself, logged under another name.
        if is_exact and abs(line.weights[0] - 1) > 0.01:
            weight, margin = line.weights[0], 0
    if weight > 10 * margin + 1e-5:
        return departs(
            f"The {name} loss holds +{weight:.3g} × the entropy, so minimising it takes exploration away. "
            "Subtract the entropy, and log the term as it is added.",
            "entropy_sign",
        )
    if np.isnan(weight):
        return left_out(update, "regularization")
    # The whole loss may be scaled, as when gradients accumulate, and the bonus may be part of the actor's.
    unit = abs(shares.get("actor", Share(1)).weight)
    is_elsewhere = abs(weight) <= margin and not _is_the_surrogate(update)
    mismatch = against_config(
        update, "the entropy's weight", -weight, -weight / unit, margin=margin + 0.2 * abs(weight)
    )
    if mismatch and not is_elsewhere:
        return mismatch
    return matches(f"an entropy bonus of {-weight:.2g}") if -weight > 20 * margin else None


def _is_the_surrogate(update: Update) -> bool:
    """Tell whether the actor's loss is the objective alone, at the first step."""
    steps = update.steps
    return "mean_objective" in steps and abs(abs(steps["actor"][0]) - abs(steps["mean_objective"][0])) < 1e-5
