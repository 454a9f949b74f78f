"""The stage `critic_loss`: it follows from the values and their targets, with any weight."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rollscope.diagnosis.stages.loss import (
    Formula,
    Loss,
    Share,
    left_out,
    shares_of_total,
    weighted,
    with_loss,
)
from rollscope.diagnosis.stages.settings import against_config
from rollscope.diagnosis.stages.update import Rows, Update
from rollscope.diagnosis.verdicts import CannotTell, Verdict, departs

_LIMITS = (0.1, 0.2, 0.3, 0.5, 1, 2, 5, 10)


def _squared_error(rows: Rows) -> np.ndarray:
    return np.square(rows.arrays["value"] - rows.arrays["value_target"])


def _huber(rows: Rows, limit: float) -> np.ndarray:
    size = np.sqrt(_squared_error(rows))
    return np.where(size <= limit, size**2, limit * (2 * size - limit))


def _old_value(update: Update, rows: Rows) -> np.ndarray:
    traced = rows.arrays["value"] if rows.step == 0 else update.looked_up(rows.arrays, "value")
    return rows.arrays.get("old_value", traced)


def _clipped(
    update: Update, rows: Rows, limit: float, takes_worse: bool = True, crosses: bool = False
) -> np.ndarray:
    """Clip the value around the old one. If it `crosses`, each value meets every row's target."""
    old, target = _old_value(update, rows), rows.arrays["value_target"]
    value = rows.arrays["value"][:, None] if crosses else rows.arrays["value"]
    errors = np.square(old + (value - old).clip(-limit, limit) - target)
    errors = np.maximum(errors, np.square(value - target)) if takes_worse else errors
    return errors.mean(axis=1) if crosses else errors


def _crossed(rows: Rows) -> np.ndarray:
    value, target = rows.arrays["value"], rows.arrays["value_target"]
    return _squared_error(rows) + 2 * (value - value.mean()) * (target - target.mean())


def _right_formulas(update: Update, given: list[float]) -> Iterator[tuple[str, Formula]]:
    yield "the squared error", _squared_error
    for limit in (*given, *_LIMITS):
        for takes_worse in (True, False):
            clipped = partial(_clipped, update, limit=limit, takes_worse=takes_worse)
            yield f"the squared error, clipped at {limit:.3g} around the old value", clipped
        yield (
            f"the squared error, made linear as in Huber's loss, δ = {limit:.3g}",
            partial(_huber, limit=limit),
        )
    yield "the squared error, capped at 10", lambda rows: np.minimum(_squared_error(rows), 10)


def formula(update: Update) -> Verdict:
    update.require("Minibatch.value", "Minibatch.value_target")
    minibatches = with_loss(update, "critic")
    if fault := left_out(update, "critic"):
        return fault
    # An earlier update's first step tests the weight, even where this update has a single step.
    if update.earlier and update.earlier.first:
        minibatches += with_loss(update.earlier, "critic")[:1]
    if len(minibatches) < 2 or not any(rows.numbers["mean_squared_error"] for rows in minibatches):
        raise CannotTell("it takes two steps with an error")

    # A clip is added to a value that may be far larger, and is then rounded the same way in every row.
    loss = Loss("critic", minibatches, _squared_error, lambda rows: rows.numbers["mean_squared_error"], 1e-4)
    given = list(update.steps.get("clip_range", ())[:1])
    for words, each in _right_formulas(update, given):
        if (weight := loss.weight(each)) > 0:
            return _against_config(update, weight) or weighted(words, weight)
    example = loss.example("The mean squared error")
    if loss.weight(_crossed) or (
        given and loss.weight(partial(_clipped, update, limit=given[0], crosses=True))
    ):
        return departs(
            "The critic's loss follows Var(value) + Var(target) + bias², and not the mean squared error. "
            f"{example} Shapes (n,) and (n, 1) broadcast to (n, n), so the critic learns only the mean. "
            "Squeeze the value's last axis.",
            "critic_loss_mismatch",
        )
    # Before any gradient step, clipping around the old value changes nothing.
    firsts = loss._replace(minibatches=[rows for rows in minibatches if rows.step == 0] or minibatches[:1])
    if np.isnan(_old_value(update, update.minibatches[-1])).any() and firsts.weight(_squared_error):
        raise CannotTell("it is not the plain squared error; to test a clipped one, pass Minibatch.old_value")
    return departs(f"No right formula fits the critic's loss. {example}")


def _against_config(update: Update, of_formula: float) -> Verdict | None:
    """Allow for a loop that logs the loss before or after its weight, and that halves the square or not."""
    shares = shares_of_total(update)
    weight, margin = shares.get("critic", Share())
    scaled = (weight * each for each in (1, of_formula, 2 * of_formula))
    readings = [each / unit for each in scaled for unit in (1, abs(shares.get("actor", Share()).weight))]
    return against_config(update, "the critic's weight", *readings, margin=margin + 0.05 * weight)
