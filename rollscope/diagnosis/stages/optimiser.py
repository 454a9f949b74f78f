"""The stage `optimiser`: updates follow from the gradients, with state that carries on, and are applied."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from rollscope.diagnosis.stages.fits import precision, rms
from rollscope.diagnosis.stages.settings import against_config, configured
from rollscope.diagnosis.stages.update import Update
from rollscope.diagnosis.verdicts import CannotTell, Verdict, departs, matches

Direction = Callable[[np.ndarray], np.ndarray]
"""It turns `[..., step, coordinate]` gradients into steps at a rate of 1, from a fresh state."""

_STEPS = 16
_LIMITS = (np.inf, 0.1, 0.25, 0.5, 1, 2, 5, 10, 40)
_EXACT, _CLOSE = 1e-3, 0.03


def _average(values: np.ndarray, decay: float) -> np.ndarray:
    """Take the exponential moving average over steps, starting from 0."""
    lags = np.subtract.outer(*[np.arange(values.shape[-2])] * 2)
    return np.where(lags >= 0, (1 - decay) * decay ** abs(lags), 0) @ values


def _adam(grads: np.ndarray, first: float, second: float, epsilon: float) -> np.ndarray:
    steps = np.arange(1, grads.shape[-2] + 1)[:, None]
    mean, square = (
        _average(grads, first) / (1 - first**steps),
        _average(grads**2, second) / (1 - second**steps),
    )
    return mean / (np.sqrt(square) + epsilon)


def _rmsprop(grads: np.ndarray, decay: float, inside: float, outside: float) -> np.ndarray:
    return grads / (np.sqrt(_average(grads**2, decay) + inside) + outside)


def _optimisers() -> Iterator[tuple[str, Direction]]:
    for first, second in ((0.9, 0.999), (0.9, 0.99), (0.9, 0.95), (0.95, 0.999), (0.99, 0.99), (0.9, 0.9)):
        for epsilon in (1e-8, 1e-7, 1e-6, 1e-5, 1e-4):
            adam = partial(_adam, first=first, second=second, epsilon=epsilon)
            yield f"Adam, β = ({first}, {second}), ε = {epsilon:g}", adam
    for decay in (0.9, 0.99):
        for inside, outside in ((1e-8, 0), (1e-5, 0), (0, 1e-8), (0, 1e-5)):
            yield f"RMSProp, decay {decay}", partial(_rmsprop, decay=decay, inside=inside, outside=outside)
    yield "SGD", lambda grads: grads
    yield "SGD, momentum 0.9", lambda grads: 10 * _average(grads, 0.9)


def rule(update: Update) -> Verdict | None:
    """Replay from a fresh state, which must fit in the run's first update, and in no other."""
    arrays = update.sample.optimiser
    if not {"grad", "update"} <= arrays.keys():
        raise CannotTell("its rule, which needs Minibatch.grads and updates, or `optimizer=`")
    moves = arrays["update"][:_STEPS].any(axis=0) & arrays["grad"][:_STEPS].any(axis=0)  # or it is frozen
    grads, updates = (arrays[name][:_STEPS, moves] for name in ("grad", "update"))
    if len(grads) < 3 or moves.sum() < 4 or not np.isfinite([grads, updates]).all():
        return None
    is_fresh = (np.sign(updates[0]) == -np.sign(grads[0])).mean() > 0.95
    if update.index and is_fresh:
        error, words, *_ = _best_rule(update, grads, updates)
        if error < _EXACT and words.startswith("Adam"):
            return departs(
                f"In update {update.index + 1}, the steps are those of a new {words}, to within "
                f"{error:.1g}, so the optimiser's state starts afresh. Make it once, and carry the state "
                "that each step returns.",
                "optimiser_mismatch",
            )
    return None if update.index else _first_rule(update, grads, updates, is_fresh)


def _first_rule(update: Update, grads: np.ndarray, updates: np.ndarray, is_fresh: bool) -> Verdict:
    error, words, limit, rate = _best_rule(update, grads, updates)
    if error < _CLOSE and rate < 0:
        example = f"The updates are those of {words}, at a rate of {rate:.3g}, so they climb the loss."
    elif error < _EXACT:
        largest = update.sample.optimiser["grad_norm"][:_STEPS].max()
        wanted = min(configured(update, "the gradient's limit").values(), default=np.inf)
        mismatch = against_config(update, "the gradient's limit", limit, margin=0.01 * wanted)
        if mismatch and 0 < 1.5 * min(wanted, limit) < largest:
            return mismatch
        return matches(
            f"{words}, gradients clipped to a norm of {limit:g}" if largest > 1.1 * limit else words
        )
    elif error < _CLOSE:
        return matches(f"close to {words.partition(',')[0]}")
    elif (abs(updates) > 0.9 * abs(updates).max(axis=1, keepdims=True)).mean() > 0.8:
        example = "Every coordinate moves by the same amount at each step, as with a new Adam each time."
    elif is_fresh:
        step, column = np.unravel_index(abs(updates).argmax(), updates.shape)
        example = (
            f"No usual optimiser gives these updates: the nearest, {words}, is off by {error:.0%}. One "
            f"parameter had the gradients {_listed(grads[: step + 2, column])} and the updates "
            f"{_listed(updates[: step + 2, column])}."
        )
    else:
        raise CannotTell("its rule, since it began with a state, or mixes coordinates")
    return departs(example, is_final=True)


def _listed(values: np.ndarray) -> str:
    return ", ".join(f"{value:.3g}" for value in values[:4])


def _best_rule(update: Update, grads: np.ndarray, updates: np.ndarray) -> tuple[float, str, float, float]:
    """Find the rule and the clipping that come nearest: the relative error, its name, the limit and the rate.

    Each step may have its own rate, for a schedule, and so may each coordinate, for layers with their own.
    """
    limits = np.array([*(x for x in configured(update, "the gradient's limit").values() if x > 0), *_LIMITS])
    norms = update.sample.optimiser["grad_norm"][: len(grads)]
    clipped = grads * np.minimum(1, limits[:, None] / norms)[..., None]
    target = updates / np.linalg.norm(updates, axis=0)
    best = np.inf, "", np.inf, 0.0
    for words, direction in _optimisers():
        steps = -direction(clipped)
        fitted = steps / np.linalg.norm(steps, axis=1, keepdims=True)
        for axis in (2, 1, 2):  # each step's rate, and each coordinate's, in turn
            squares = (fitted**2).sum(axis, keepdims=True) + 1e-300
            fitted *= (target * fitted).sum(axis, keepdims=True) / squares
        errors = np.nan_to_num(np.median(np.linalg.norm(target - fitted, axis=1), axis=1), nan=np.inf)
        index = int(np.argmax(errors <= 1.5 * errors.min() + 1e-6))
        if errors[index] < best[0] - 1e-6:
            rate = np.nanmedian(updates / steps[index])
            best = float(errors[index]), words, float(limits[index]), float(rate)
    return best


def applied(update: Update) -> Verdict | None:
    params, arrays = update.sample.params, update.sample.optimiser
    if not params or "update_sum" not in arrays:
        raise CannotTell("whether updates reach the parameters, which needs them and `params=`")
    change, total = params["after"] - params["before"], arrays["update_sum"]
    rounding = precision(params["after"]) * rms(params["after"]) * np.sqrt(max(update.sample.num_steps, 1))
    if not (np.isfinite(change).all() and rms(total) > 10 * rounding):
        return None

    def is_near(expected: np.ndarray | float) -> bool:
        return rms(change - expected) <= 0.01 * rms(total) + rounding

    before = update.previous.sample.optimiser.get("update_sum", np.nan) if update.previous else np.nan
    if is_near(total) or is_near(before):  # a loop may give the parameters that acted
        return matches("updates reach the parameters")
    if not change.any():
        return departs(
            f"The parameters have not changed, although their updates have a size of {rms(total):.3g}. Keep "
            "what apply_updates returns, and carry it into the next update.",
            "params_not_updated",
        )
    seen = f"A few parameters changed by {rms(change):.3g}, {rms(change - total):.3g} off their updates' sum."
    last = arrays["update"][-1]
    for fault, wrong in {
        "are subtracted from the parameters, which so climb the loss. Optax's are to be added": -total,
        "are not kept: each update starts from the same parameters. Carry the new ones on": total - before,
        "are lost but for the last minibatch's. Carry the parameters from one minibatch to the next": last,
    }.items():
        if is_near(wrong):
            return departs(f"{seen} The updates {fault}.", "params_not_updated")
    if not update.previous:
        return None
    return departs(f"{seen} Something other than the optimiser changes them, or only some are applied.")
