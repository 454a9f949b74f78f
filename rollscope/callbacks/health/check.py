"""What all alarms share: firing once until the fault clears, and the action that follows."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct

from rollscope.callbacks.health.config import AlarmError, HealthConfig
from rollscope.core.callback import Callback, Signals
from rollscope.core.records import Alarm, Record
from rollscope.core.reporter import Reporter
from rollscope.reducers.reducer import First


class Finding(First):
    """The first time that a check fired. `names` are those to which indices in the value refer."""

    names: tuple[str, ...] = struct.field(pytree_node=False, default=())

    def result(self) -> dict[str, Any] | None:
        return {**self.value, "names": self.names} if self.happened else None


class Check(Callback):
    alarm: ClassVar[str]

    def __init__(self, config: HealthConfig) -> None:
        self.config = config

    def on_report(self, record: Record, reporter: Reporter) -> None:
        for alarm in record.alarms:
            if alarm.name == self.alarm and self.config.action == "stop":
                reporter.stop(f"the alarm {alarm.name} fired")
            elif alarm.name == self.alarm and self.config.action == "raise":
                raise AlarmError(alarm.message)


class Latch(struct.PyTreeNode):
    """The latest updates with and without the fault, and whether it has been reported."""

    last_good: jax.Array
    last_bad: jax.Array
    reported: jax.Array
    memory: Any = None


class Reading(struct.PyTreeNode):
    """One look at a signal.

    Attributes:
        value: The number that the message quotes.
        where: An index into `names`.
        memory: Kept for the next look.
    """

    bad: jax.Array
    value: jax.Array
    where: jax.Array | None = None
    names: tuple[str, ...] = struct.field(pytree_node=False, default=("",))
    memory: Any = None


class Threshold(Check):
    """An alarm on one number. `message` is formatted with `value`, `name` and `config`."""

    message: ClassVar[str]
    patient: ClassVar[bool] = False

    def first_memory(self, signals: Signals) -> Any:
        return None

    def read(self, signals: Signals, memory: Any) -> Reading:
        raise NotImplementedError

    def init(self, signals: Signals) -> Latch:
        return Latch(jnp.int32(-1), jnp.int32(-1), jnp.bool_(False), self.first_memory(signals))

    def observe(self, latch: Latch, signals: Signals) -> tuple[Latch, dict[str, Any]]:
        reading, update, patience = (
            self.read(signals, latch.memory),
            signals.clock.update,
            self.config.patience,
        )
        bad = reading.bad & jnp.isfinite(reading.value)  # NaN has an alarm of its own, which names the cause
        last_good, last_bad = jnp.where(bad, latch.last_good, update), jnp.where(bad, update, latch.last_bad)
        fires = bad & ~latch.reported & (update - last_good >= (patience if self.patient else 0))
        reported = (latch.reported | fires) & (update - last_bad <= patience)
        details = {"value": reading.value, "where": reading.where}
        return Latch(last_good, last_bad, reported, reading.memory), {
            "_found": Finding(details, fires, reading.names)
        }

    def summarize(self, window: Mapping[str, Any]) -> dict[str, Any]:
        if not (found := window["_found"]):
            return {}
        text = self.message.format(
            value=found["value"], name=found["names"][found["where"] or 0], config=self.config
        )
        return {"_alarm": Alarm(self.alarm, text)}
