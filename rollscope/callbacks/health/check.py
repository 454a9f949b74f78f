"""What a check is: a few numbers that are read inside jit, and the words that the host makes of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rollscope.core.callback import Signals
from rollscope.diagnosis.alarms import AlarmName
from rollscope.diagnosis.config import HealthConfig

Memory = Mapping[str, jax.Array]
"""What the checks keep from one signal to the next. They share it, so that one can heed another."""


class Reading(NamedTuple):
    """One look at one signal.

    Attributes:
        evidence: The scalars and vectors that the message needs. They reach the host as floats.
        names: Those to which the evidence refers by index.
    """

    bad: jax.Array
    evidence: Sequence[ArrayLike]
    names: tuple[str, ...] = ()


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
        wait: For how many updates in a row the fault must be found.
    """

    alarm: AlarmName
    needs: tuple[str, ...]
    read: Callable[[Signals, HealthConfig, Memory], Reading | None]
    explain: Callable[[Sequence[Finding], HealthConfig], str]
    wait: int | Literal["patience"] = 0


class Note(NamedTuple):
    """Brings part of the memory up to date before the checks read it, unless its `alarm` is ignored."""

    needs: tuple[str, ...]
    take: Callable[[Signals, Memory], Memory]
    alarm: AlarmName | None = None


def reading_of(bad: jax.Array, value: jax.Array) -> Reading:
    """Of one number. NaN has an alarm of its own, which names the cause."""
    return Reading(bad & jnp.isfinite(value), (value,))


def limit_of(config: HealthConfig, setting: str, *, eased_to: float, where: jax.Array) -> ArrayLike:
    """A default gives way where a sound run may exceed it. A limit that the user has set does not."""
    limit = getattr(config, setting)
    return limit if setting in config.model_fields_set else jnp.where(where, eased_to, limit)


def saying(message: str) -> Callable[[Sequence[Finding], HealthConfig], str]:
    """For evidence that is a `value`, and perhaps scores, of which the highest picks the `name`."""

    def explain(findings: Sequence[Finding], config: HealthConfig) -> str:
        ((_, (value, *scores), names),) = findings
        name = max(zip(names, scores, strict=False), key=lambda pair: pair[1], default=("",))[0]
        return message.format(value=value, name=name, patience=config.patience)

    return explain
