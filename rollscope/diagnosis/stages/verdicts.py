"""What a stage may say of an update, and how it compares that with the run's config."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rollscope.core.records import Status
from rollscope.diagnosis.alarms import AlarmName
from rollscope.diagnosis.stages.update import Update

_SPELLINGS = {
    "γ": ("gamma", "discount", "discounting", "discount_factor", "discounting_factor"),
    "λ": ("gae_lambda", "lam", "lambda", "lambda_", "lmbda", "gae_lam"),
    "ε": ("clip_range", "clip_eps", "clip_coef", "clip_param", "clipping_epsilon", "clip_epsilon"),
    "the gradient's limit": ("max_grad_norm", "max_gradient_norm", "gradient_clipping", "grad_clip"),
}
_BEFORE_SCHEDULES = 4
"""A setting may be annealed from its value in the config, so only this many updates are compared with it."""


class Verdict(NamedTuple):
    """One thing that a stage saw.

    Attributes:
        detail: With an alarm, its message.
        about: Which of the stage's questions it answers, so that a later sample can fill in an open one.
        is_final: Whether a departure stands at once, since no later sample can test it again.
    """

    status: Status
    detail: str
    alarm: AlarmName | None = None
    about: str = ""
    is_final: bool = False


Verdicts = Iterator[Verdict]


def matches(formula: str, about: str = "") -> Verdict:
    return Verdict("matches", formula, about=about)


def departs(example: str, alarm: AlarmName | None = None, *, is_final: bool = False) -> Verdict:
    """Say that no right formula fits. Name an alarm only if a known wrong one does."""
    return Verdict("departs", example, alarm, is_final=is_final or alarm is not None)


def not_judged(reason: str, about: str = "") -> Verdict:
    return Verdict("not judged", reason, about=about)


def configured(update: Update, symbol: str) -> dict[str, float]:
    """Find the numbers that the config gives for a setting, under its usual names and at any depth."""
    return {
        key: float(value)
        for key, value in update.config.items()
        if re.split(r"[./]", key)[-1].lower() in _SPELLINGS[symbol]
        and isinstance(value, int | float)
        and not isinstance(value, bool)
    }


def against_config(update: Update, symbol: str, found: float, doubt: float) -> Verdicts:
    """Raise an alarm if the config has the setting, and none of its entries for it is near what was found."""
    wanted = configured(update, symbol)
    if wanted and update.index < _BEFORE_SCHEDULES and all(abs(x - found) > doubt for x in wanted.values()):
        key, value = next(iter(wanted.items()))
        yield departs(
            f"The update is computed with {symbol} = {round(found, 3):g}, but the config says {key} = "
            f"{value:g}. Check that the setting reaches the formula, and in the right place among its "
            "arguments.",
            "config_mismatch",
        )
