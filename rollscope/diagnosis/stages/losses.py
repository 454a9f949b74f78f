"""The stages `actor_loss` and `critic_loss`: each loss follows from its minibatch's rows, with any weight."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from rollscope.diagnosis.stages.fits import fit, precision
from rollscope.diagnosis.stages.update import Rows, Update
from rollscope.diagnosis.stages.verdicts import (
    Verdict,
    Verdicts,
    against_config,
    configured,
    departs,
    matches,
    not_judged,
)

Formula = Callable[[Rows], np.ndarray]
"""It gives a loss for each row, and NaN for a row that it cannot tell."""

_CLIP_RANGES = (0.05, 0.1, 0.15, 0.2, 0.25, 0.28, 0.3, 0.4, 0.5)
_VALUE_RANGES = (0.1, 0.2, 0.3, 0.5, 1, 2, 5, 10)


class _Loss(NamedTuple):
    """One loss in the kept minibatches.

    Attributes:
        textbook: The formula whose mean the device took over all rows, under the name `exact`.
    """

    name: str
    minibatches: list[Rows]
    textbook: Formula
    exact: Callable[[Rows], float]

    def weight(self, formula: Formula, *extras: Formula) -> float | None:
        """Find the one weight with which the formula gives this loss in every minibatch, if there is one.

        Only its difference from the textbook's is estimated from the kept rows. Extra terms have weights of
        their own.
        """
        found = np.array([rows.numbers[self.name] for rows in self.minibatches])
        expected, chance, rounding = np.array([self.estimate(formula, rows) for rows in self.minibatches]).T
        doubts = chance + rounding
        columns = [
            expected,
            *(np.array([extra(rows).mean() for rows in self.minibatches]) for extra in extras),
        ]
        if not np.isfinite([*columns, doubts]).all() or 4 * chance.max() > abs(expected).max():
            return None
        line = fit(found / doubts, *(column / doubts for column in columns))
        weight = float(line.weights[0])
        # With extra terms the weight must be 1, or there would be too many weights to test.
        is_plain = not extras or (abs(weight - 1) < 0.01 and line.weights[1] > 0)
        # A huge weight would stretch a formula that is all rounding over any loss.
        allowed = abs(weight) if (abs(expected) > 3 * doubts).any() else min(abs(weight), 1)
        return weight if weight and is_plain and line.error <= allowed else None

    def estimate(self, formula: Formula, rows: Rows) -> tuple[float, float, float]:
        """Give the mean over the whole minibatch, and how far off chance and rounding may put it."""
        textbook = self.textbook(rows)
        changes = formula(rows) - textbook
        if not (changes := changes[np.isfinite(changes)]).size:
            return np.nan, np.nan, np.nan
        unseen = max(1 - changes.size / rows.numbers["count"], 0)
        rounding = precision(*rows.arrays.values()) / 2 + 2e-6
        chance = 4 * changes.std() * np.sqrt(unseen / changes.size)
        return self.exact(rows) + changes.mean(), chance, rounding * abs(textbook).mean() + 1e-30

    def example(self, words: str) -> str:
        """Work through the first and the last minibatch, whose weights cannot both be right."""
        first, last = (
            f"{self.exact(rows):.5g} in gradient step {rows.step + 1}, "
            f"where the loss was {rows.numbers[self.name]:.5g}"
            for rows in (self.minibatches[0], max(reversed(self.minibatches), key=lambda rows: rows.step))
        )
        return f"{words} gives {first}, and {last}."


def _minibatches(update: Update, loss: str) -> list[Rows]:
    return [rows for rows in update.minibatches if loss in rows.numbers]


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


def _crossed_surrogate(rows: Rows) -> np.ndarray:
    limit, advantage = rows.numbers.get("clip_range", np.inf), rows.arrays["advantage"]
    ratio, gain = np.exp(rows.arrays["log_ratio"]), np.maximum(advantage, 0).mean()
    setback = rows.numbers["mean_advantage"] - gain
    return -gain * np.minimum(ratio, 1 + limit) - setback * np.maximum(ratio, 1 - limit)


def _divergence(rows: Rows) -> np.ndarray:
    return np.expm1(rows.arrays["log_ratio"]) - rows.arrays["log_ratio"]


def _log_prob(update: Update, rows: Rows) -> np.ndarray:
    return rows.arrays.get("log_prob", update.looked_up(rows.arrays, "log_prob") + rows.arrays["log_ratio"])


def _actor_formulas(update: Update, given: float | None) -> Iterator[tuple[str, list[Formula]]]:
    """List the right formulas, each with any extra terms. A loop that gives a clip range must use it."""
    base = f"the clipped objective, ε = {given:.3g}" if given else "the objective, with no ratio clipped"
    yield base, [_surrogate]
    for limit in () if given else (*configured(update, "ε").values(), *_CLIP_RANGES):
        yield f"the clipped objective, ε = {limit:.3g}", [partial(_surrogate, low=limit)]
    for limit in (2, 3, 5, 10):
        yield f"{base}, with a dual clip at {limit}", [partial(_dual_clip, limit=limit)]
    for limit in _CLIP_RANGES if given else ():
        yield f"{base} below and {limit} above", [partial(_surrogate, high=limit)]
    for estimator in (
        _divergence,
        lambda rows: rows.arrays["log_ratio"] ** 2,
        lambda rows: -rows.arrays["log_ratio"],
    ):
        yield f"{base}, with a KL penalty", [_surrogate, estimator]
    if not update.lacks("Minibatch.entropy"):
        yield f"{base}, with the entropy", [_surrogate, lambda rows: -np.array(rows.numbers["mean_entropy"])]
    yield "the plain policy gradient", [lambda rows: -_log_prob(update, rows) * rows.arrays["advantage"]]


def judge_actor(update: Update) -> Verdicts:
    if missing := update.lacks("Minibatch.log_ratio", "Minibatch.advantage"):
        yield not_judged(f"pass {missing}")
        return
    yield from _entropy_is_a_bonus(update)
    minibatches = _minibatches(update, "actor")
    loss = _Loss("actor", minibatches, _surrogate, lambda rows: -rows.numbers["mean_objective"])
    if all(_goes_against(each) for each in (update.earlier, update)):
        yield departs(
            "In two updates, actions with higher advantages became less likely at almost every gradient "
            "step. Check the sign with which the actor's loss enters the total, and that of the advantages.",
            "actor_loss_mismatch",
        )
    if not minibatches:
        yield not_judged("name a loss `actor` in Minibatch.losses")
    elif (
        sum(
            abs(rows.arrays["log_ratio"]).max() > 1e-4 and rows.arrays["advantage"].any()
            for rows in minibatches
        )
        < 2
    ):
        yield not_judged("the policy hardly moves within an update")
    else:
        yield from _actor_formula(update, loss)


def _actor_formula(update: Update, loss: _Loss) -> Verdicts:
    given = loss.minibatches[0].numbers.get("clip_range")
    example = loss.example("The clipped objective, negated," if given else "The objective, negated,")
    if given:
        yield from against_config(update, "ε", given, 0.02 * given)
    for words, terms in _actor_formulas(update, given):
        if (weight := loss.weight(*terms)) is None:
            continue
        if weight < 0 and _goes_against(update):  # a loop that only logs the objective moves the right way
            yield departs(
                f"The actor's loss has the wrong sign, so the optimiser makes good actions rarer. {example} "
                "Minimise the negative of the objective.",
                "actor_loss_mismatch",
            )
        elif given and loss.weight(partial(_surrogate, low=np.inf)) and words.endswith(f"{given:.3g}"):
            yield not_judged("the objective fits, but no ratio has reached the clip range")
        else:
            yield matches(words + f", × {weight:.3g}" * (abs(weight - 1) > 0.01))
        return
    if given and loss.weight(partial(_surrogate, low=np.inf)):
        yield departs(f"The actor's loss is not clipped, although it gives a clip range. {example}")
        return
    if loss.weight(partial(_surrogate, pick=np.maximum)):
        fault = "takes the maximum of the clipped and the plain objective, so nothing limits a step"
        fix = "Take the minimum, and then negate it."
    elif loss.weight(_crossed_surrogate):
        fault = "pairs every ratio with every advantage, as when shapes (n,) and (n, 1) broadcast to (n, n)"
        fix = "Give both the same shape."
    elif not given and _is_partial(loss):
        yield not_judged("pass Minibatch.clip_range")
        return
    else:
        yield departs(f"No right formula fits the actor's loss. {example}")
        return
    yield departs(f"The actor's loss {fault}. {example} {fix}", "actor_loss_mismatch")


def _is_partial(loss: _Loss) -> bool:
    return any(
        len(each) < rows.numbers["count"] for rows in loss.minibatches for each in rows.arrays.values()
    )


def _goes_against(update: Update | None) -> bool:
    """Tell whether the ratio falls where the advantage is high. Right gradient steps do the opposite."""
    # Once there is nothing left to learn, the way that the policy moves is chance.
    if update is None or update.index >= 8 or len(update.steps.get("mean_log_ratio·advantage", ())) < 4:
        return False
    steps = {name.removeprefix("mean_"): values[1:] for name, values in update.steps.items()}
    spreads = [steps[f"{name}²"] - steps[name] ** 2 for name in ("log_ratio", "advantage")]
    links = (steps["log_ratio·advantage"] - steps["log_ratio"] * steps["advantage"]) / np.sqrt(
        np.prod(spreads, 0)
    )
    rows = min(steps["count"].sum(), float(update.rollout.get("count", steps["count"][0])))
    has_moved = spreads[0].max() > 1e-9
    return bool(has_moved and (links < 0).mean() > 0.8 and np.nanmean(links) < -1.25 / np.sqrt(rows))


def _entropy_is_a_bonus(update: Update) -> Verdicts:
    """Find the entropy's weight in the regularization loss, or else in the total."""
    steps = update.steps
    entropy = steps.get("mean_entropy", steps.get("entropy", np.zeros(0)))
    if len(entropy) < 4 or np.ptp(entropy) < 1e-4 * abs(entropy).max():
        return
    if {"total", "actor", "critic"} <= steps.keys() and len(entropy) >= 8:
        name, line = "total", fit(steps["total"], entropy, steps["actor"], steps["critic"])
        is_exact = line.error < 1e-5 * abs(steps["total"]).max() and 100 * line.error * line.doubts[0] < abs(
            line.weights[0]
        )
    elif "regularization" in steps:
        name, line = "regularization", fit(steps["regularization"], entropy)
        is_exact = line.error < 0.05 * np.ptp(steps["regularization"])
    else:
        return
    weight = line.weights[0]
    if is_exact and 1e-5 < weight < 0.99:  # a weight of 1 is the entropy itself, logged under another name
        yield departs(
            f"The {name} loss {'is' if name != 'total' else 'holds'} +{weight:.3g} × the entropy, so "
            "minimising it takes exploration away. Subtract the entropy, and log the term as it is added.",
            "entropy_sign",
        )


def _squared_error(rows: Rows) -> np.ndarray:
    return np.square(rows.arrays["value"] - rows.arrays["value_target"])


def _huber(rows: Rows, limit: float) -> np.ndarray:
    size = np.sqrt(_squared_error(rows))
    return np.where(size <= limit, size**2, limit * (2 * size - limit))


def _clipped_error(update: Update, rows: Rows, limit: float, takes_worse: bool) -> np.ndarray:
    arrays = rows.arrays
    old = arrays.get("old_value", arrays["value"] if rows.step == 0 else update.looked_up(arrays, "value"))
    clipped = np.square(old + (arrays["value"] - old).clip(-limit, limit) - arrays["value_target"])
    return np.maximum(clipped, _squared_error(rows)) if takes_worse else clipped


def _critic_formulas(update: Update) -> Iterator[tuple[str, Formula]]:
    yield "the squared error", _squared_error
    given = [rows.numbers["clip_range"] for rows in update.minibatches[:1] if "clip_range" in rows.numbers]
    for limit in (*given, *_VALUE_RANGES):
        for takes_worse in (True, False):
            clipped = partial(_clipped_error, update, limit=limit, takes_worse=takes_worse)
            yield f"the squared error, clipped at {limit:.3g} around the old value", clipped
        yield f"Huber's loss, δ = {limit:.3g}", partial(_huber, limit=limit)
    yield "the squared error, capped at 10", lambda rows: np.minimum(_squared_error(rows), 10)


def _crossed_error(rows: Rows) -> np.ndarray:
    value, target = rows.arrays["value"], rows.arrays["value_target"]
    return _squared_error(rows) + 2 * (value - value.mean()) * (target - target.mean())


def judge_critic(update: Update) -> Verdicts:
    if missing := update.lacks("Minibatch.value", "Minibatch.value_target"):
        yield not_judged(f"pass {missing}")
        return
    # An earlier update's first step tests the weight, even where this update has a single step.
    earlier = (
        [rows for rows in _minibatches(update.earlier, "critic") if rows.step == 0] if update.earlier else []
    )
    minibatches = [*_minibatches(update, "critic"), *earlier]
    if len(minibatches) < 2 or not any(rows.numbers["mean_squared_error"] for rows in minibatches):
        yield not_judged(
            "it takes two steps with an error" if minibatches else "name a loss `critic` in Minibatch.losses"
        )
    else:
        loss = _Loss("critic", minibatches, _squared_error, lambda rows: rows.numbers["mean_squared_error"])
        yield _critic_formula(update, loss)


def _critic_formula(update: Update, loss: _Loss) -> Verdict:
    example = loss.example("The mean squared error")
    for words, formula in _critic_formulas(update):
        if (weight := loss.weight(formula) or 0) > 0:
            return matches(words + f", × {weight:.3g}" * (abs(weight - 1) > 0.01))
    if loss.weight(_crossed_error):
        return departs(
            "The critic's loss follows Var(value) + Var(target) + bias², and not the mean squared error. "
            f"{example} Shapes (n,) and (n, 1) broadcast to (n, n), so the critic learns only the mean. "
            "Squeeze the value's last axis.",
            "critic_loss_mismatch",
        )
    # Before any gradient step, clipping around the old value changes nothing.
    firsts = loss._replace(
        minibatches=[rows for rows in loss.minibatches if rows.step == 0] or loss.minibatches[:1]
    )
    if np.isnan(_clipped_error(update, update.minibatches[-1], 1, True)).any() and firsts.weight(
        _squared_error
    ):
        return not_judged(
            "it is not the plain squared error; to test a clipped one, pass Minibatch.old_value"
        )
    return departs(f"No right formula fits the critic's loss. {example}")
