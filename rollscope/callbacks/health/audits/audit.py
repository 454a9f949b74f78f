"""What an audit is: sums that are taken inside jit, and the verdict that the host reaches from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax

from rollscope.core.callback import Signals
from rollscope.diagnosis.alarms import AlarmName
from rollscope.reducers.tree import Tree

Sums = Mapping[str, Any]
"""Numbers, arrays and `Products` by name, each added up over many observations."""


class Taken(NamedTuple):
    """One observation's sums for each agent, and what the measure wants back at the next.

    There are no sums if the signal lacks what the measure needs.
    """

    sums: Mapping[str, Mapping[str, Tree]]
    memory: jax.Array | None = None


@dataclass(frozen=True)
class Measure:
    """Sums of one signal.

    Attributes:
        take: Gets the memory too, which is zeros at first.
        memory: Its shape.
        fades: Whether older updates count for less, so that a slow drift does not spoil an exact fit.
    """

    name: str
    place: str
    take: Callable[[Signals, jax.Array], Taken]
    memory: tuple[int, ...] = (0,)
    fades: bool = True


class Verdict(NamedTuple):
    """`words` are the alarm's message, what was inferred, or why the signals cannot tell."""

    status: Literal["passed", "failed", "undecided"]
    words: str = ""


PASSED = Verdict("passed")


def failed(message: str) -> Verdict:
    return Verdict("failed", message)


def undecided(reason: str) -> Verdict:
    return Verdict("undecided", reason)


@dataclass(frozen=True)
class Audit:
    """One alarm.

    Attributes:
        needs: Paths of the signals without which it is not run.
        judge: Gets one agent's sums from each of `measures`. The first are always there, and any other
            that the loop cannot give is empty.
    """

    alarm: AlarmName
    needs: tuple[str, ...]
    measures: tuple[Measure, ...]
    judge: Callable[..., Verdict]
