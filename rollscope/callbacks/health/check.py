"""What a check is: a few numbers that are read inside jit, and the words that the host makes of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from rollscope.callbacks.health.config import AlarmName, HealthConfig
from rollscope.core.callback import Signals

Memory = Mapping[str, jax.Array]


class Reading(NamedTuple):
    """One look at one signal.

    Attributes:
        evidence: The scalars and vectors that the message needs. They reach the host as floats.
        names: Those to which the evidence refers by index.
        memory: Kept for the next look.
    """

    bad: jax.Array
    evidence: Sequence[ArrayLike]
    names: tuple[str, ...] = ()
    memory: Memory | None = None


class Finding(NamedTuple):
    """On the host: a report's first reading that fired, at one signal, with its evidence in one list."""

    place: str
    evidence: list[float]
    names: tuple[str, ...]


@dataclass(frozen=True)
class Check:
    """One alarm.

    Attributes:
        needs: Paths of signals. It reads when the first is observed, or if there is none, at every signal.
        patient: Whether the fault must last for `patience` updates.
        remember: Makes the memory at `init`, from an empty one, and brings it up to date at each signal.
    """

    alarm: AlarmName
    needs: tuple[str, ...]
    read: Callable[[Signals, HealthConfig, Memory], Reading | None]
    explain: Callable[[Sequence[Finding], HealthConfig], str]
    patient: bool = False
    remember: Callable[[Signals, Memory], Memory] | None = None
