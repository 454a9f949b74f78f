"""What a check may answer: a verdict, None where it has nothing to say, or that it cannot tell."""

from typing import NamedTuple

from rollscope.diagnosis.alarms import AlarmName


class CannotTell(Exception):
    """Raised by a check or a finding's rule, with what it would need."""


class Verdict(NamedTuple):
    """The right formula that fits, or a worked example of how none does.

    Attributes:
        is_final: Whether a departure stands at once, and needs no second sample.
        message: The words of the alarm, if they are not the `detail`.
        group: For language models, the group of rollouts that shows the departure.
    """

    detail: str
    departs: bool = False
    alarm: AlarmName | None = None
    is_final: bool = False
    message: str = ""
    group: int = 0


def matches(formula: str = "") -> Verdict:
    """Say that the check passed. Only one that has a formula shows in the summary."""
    return Verdict(formula)


def departs(
    example: str, alarm: AlarmName | None = None, *, is_final: bool = False, group: int = 0
) -> Verdict:
    """Say that no right formula fits. Name an alarm only if a known wrong one does."""
    return Verdict(example, True, alarm, is_final or alarm is not None, group=group)


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"
