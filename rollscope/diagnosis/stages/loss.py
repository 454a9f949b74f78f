"""Finds the weight with which a formula gives a loss, and that with which a loss enters the total."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rollscope.diagnosis.stages.fits import fit, precision
from rollscope.diagnosis.stages.update import Rows, Update
from rollscope.diagnosis.verdicts import CannotTell, Verdict, departs, matches

Formula = Callable[[Rows], np.ndarray]
"""It gives a loss for each row, and NaN for a row that it cannot tell."""


class Loss(NamedTuple):
    """One loss in the kept minibatches.

    Attributes:
        textbook: The formula whose mean the device took over all rows. `exact` reads that mean.
        slack: The relative error that another formula's difference from the textbook's may have.
    """

    name: str
    minibatches: list[Rows]
    textbook: Formula
    exact: Callable[[Rows], float]
    slack: float = 0

    def weight(self, formula: Formula, *extras: Formula) -> float:
        """Find the one weight with which the formula gives this loss in every minibatch, or else give 0.

        Only its difference from the textbook's is estimated from the kept rows. Extra terms have weights of
        their own.
        """
        found = np.array([rows.numbers[self.name] for rows in self.minibatches])
        expected, chance, rounding = np.array([self._estimate(formula, rows) for rows in self.minibatches]).T
        margins = chance + rounding
        terms = [np.array([extra(rows).mean() for rows in self.minibatches]) for extra in extras]
        if not np.isfinite([expected, margins, *terms]).all() or 4 * chance.max() > abs(expected).max():
            return 0
        line = fit(found / margins, *(column / margins for column in (expected, *terms)))
        weight = float(line.weights[0])
        # With extra terms the weight must be 1, or there would be too many weights to test.
        is_plain = not extras or (abs(weight - 1) < 0.01 and line.weights[1] > 0)
        # A huge weight would stretch a formula that is all rounding over any loss.
        allowed = abs(weight) if (abs(expected) > 3 * margins).any() else min(abs(weight), 1)
        return weight if is_plain and line.error <= allowed else 0

    def _estimate(self, formula: Formula, rows: Rows) -> tuple[float, float, float]:
        """Give the mean over the whole minibatch, and how far off chance and rounding may put it."""
        textbook = self.textbook(rows)
        changes = formula(rows) - textbook
        if not (changes := changes[np.isfinite(changes)]).size:
            return np.nan, np.nan, np.nan
        unseen = max(1 - changes.size / rows.numbers["count"], 0)
        chance = 4 * changes.std() * np.sqrt(unseen / changes.size)
        rounding = (precision(*rows.arrays.values()) / 2 + 2e-6) * abs(textbook).mean() + 1e-30
        mean = self.exact(rows) + changes.mean()
        # A formula far below the textbook's would have its slack stretched by the weight.
        return mean, chance, rounding + self.slack * min(abs(changes).mean(), abs(mean))

    def example(self, words: str) -> str:
        """Work through the first and the last minibatch, whose weights cannot both be right."""
        first, last = (
            f"{self.exact(rows):.5g} in gradient step {rows.step + 1}, "
            f"where the loss was {rows.numbers[self.name]:.5g}"
            for rows in (self.minibatches[0], max(reversed(self.minibatches), key=lambda rows: rows.step))
        )
        return f"{words} gives {first}, and {last}."


def with_loss(update: Update, name: str) -> list[Rows]:
    """Give the kept minibatches that have a loss of this name."""
    if name not in update.steps:
        raise CannotTell(f"it needs a loss named `{name}` in Minibatch.losses")
    return [rows for rows in update.minibatches if name in rows.numbers]


def weighted(formula: str, weight: float) -> Verdict:
    return matches(formula if abs(weight - 1) <= 0.01 else f"{formula}, × {weight:.3g}")


class Share(NamedTuple):
    """A term's weight in the total loss, and how far off that may be."""

    weight: float = np.nan
    margin: float = np.inf


@lru_cache(maxsize=1)
def shares_of_total(update: Update) -> dict[str, Share]:
    """Find each term's weight, if the total is exactly a weighted sum of terms that the loop passes."""
    steps = {**update.steps, "entropy": update.entropies}
    if not {"total", "actor"} <= steps.keys() or len(total := steps["total"]) < 8:
        return {}
    for third in ("entropy", "regularization"):
        terms = {name: steps[name] for name in ("actor", "critic", third) if len(steps.get(name, ()))}
        for constant in ((), (1,)):
            line = fit(total, *terms.values(), *constant)
            size = sum(
                abs(weight * term).max() for weight, term in zip(line.weights, terms.values(), strict=False)
            )
            if line.error <= (rounding := 4 * precision(total) * size):
                margins = 2 * rounding * line.sensitivities
                return dict(zip(terms, map(Share, line.weights, margins), strict=False))
    return {}


def left_out(update: Update, name: str) -> Verdict | None:
    """Say if the total does not hold a loss, or holds its negative beside the actor's."""
    shares = shares_of_total(update)
    weight, margin = shares.get(name, Share())
    is_negated = weight < -margin and name != "actor" and shares["actor"].weight > 0
    if not (is_negated or abs(weight) + margin < 1e-4):
        return None
    parts = " ".join(f"{round(share.weight, 4) + 0:+.3g} × {term}" for term, share in shares.items())
    fault = "subtracts" if is_negated else "leaves out"
    return departs(
        f"The total loss {fault} the {name} loss: at each gradient step it is {parts}.", is_final=True
    )
