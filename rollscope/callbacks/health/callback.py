"""Runs the catalogue's checks through one latch, and acts on their alarms."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from rollscope.callbacks.health.catalogue import CATALOGUE
from rollscope.callbacks.health.check import Finding, Memory, Reading
from rollscope.callbacks.health.config import AlarmError, HealthConfig
from rollscope.callbacks.health.latch import SLOTS, Latch
from rollscope.callbacks.part import Part
from rollscope.core.callback import PLACES, Signals
from rollscope.core.errors import InputError
from rollscope.core.host.reporter import Reporter
from rollscope.core.records import Alarm, Record
from rollscope.reducers.kernels import placed
from rollscope.reducers.reducer import Reducer


class HealthCarry(struct.PyTreeNode):
    latch: Latch
    memory: dict[str, Memory]


class Evidence(Reducer):
    """For the checks of one signal, what each had read when it first fired.

    Attributes:
        checks: Each one's slot, and the names to which its evidence refers.
        rows: For each check, whether it fired and then its evidence, padded with zeros.
    """

    checks: tuple[tuple[int, tuple[str, ...]], ...] = struct.field(pytree_node=False)
    rows: jax.Array

    @classmethod
    def of(cls, readings: Mapping[int, Reading], fires: jax.Array) -> Self:
        width = 1 + max(sum(map(jnp.size, reading.evidence)) for reading in readings.values())
        parts: dict[int, ArrayLike] = {}
        for row, (slot, reading) in enumerate(readings.items()):
            starts = np.cumsum([row * width, 1, *map(jnp.size, reading.evidence)]).tolist()
            parts.update(zip(starts, (fires[slot], *reading.evidence), strict=False))
        rows = placed(parts, len(readings) * width).reshape(-1, width)
        return cls(tuple((slot, reading.names) for slot, reading in readings.items()), rows)

    def merge(self, later: Self) -> Self:
        rows = later.rows
        if later.checks != self.checks:  # the signal came without some of its fields
            if strays := [names for slot, names in later.checks if (slot, names) not in self.checks]:
                raise InputError(
                    f"HEALTH got {', '.join(strays[0])}, unlike the examples that `init` was given."
                )
            own = np.array([self.checks.index(check) for check in later.checks])
            rows = jnp.zeros_like(self.rows).at[own, : rows.shape[1]].set(rows)
        return self.replace(rows=jnp.where(self.rows[:, :1] > 0, self.rows, rows))


class Health(Part):
    uses = PLACES

    def __init__(self, config: HealthConfig) -> None:
        self._config = config
        self._checks = {
            slot: check for slot, check in enumerate(CATALOGUE) if check.alarm not in config.ignore
        }

    @property
    def wishes(self) -> tuple[str, ...]:
        return tuple(path for check in self._checks.values() for path in check.needs)

    def init(self, signals: Signals) -> HealthCarry:
        return HealthCarry(Latch.start(), _remembered(signals, {}))

    def observe(self, carry: HealthCarry, signals: Signals) -> tuple[HealthCarry, dict[str, Evidence]]:
        readings, memory = {}, _remembered(signals, carry.memory)
        for slot, check in self._checks.items():
            if all(map(signals.has, check.needs[:1])) and (
                reading := check.read(signals, self._config, memory.get(check.alarm, {}))
            ):
                readings[slot] = reading
                memory.update({check.alarm: reading.memory} if reading.memory else {})
        if not readings:
            return carry.replace(memory=memory), {}

        def by_slot(slots: Iterable[int]) -> np.ndarray:
            return np.isin(np.arange(SLOTS), list(slots))

        patience = self._config.patience
        latch, fires = carry.latch.after(
            signals.clock.update,
            bad=placed({slot: reading.bad for slot, reading in readings.items()}, SLOTS, bool),
            looked=by_slot(readings),
            waits=by_slot(slot for slot in readings if CATALOGUE[slot].patient) * patience,
            repeats=by_slot(slot for slot in readings if not CATALOGUE[slot].needs),
            patience=patience,
        )
        (place,) = signals.given
        return HealthCarry(latch, memory), {f"_{place}": Evidence.of(readings, fires)}

    def summarize(self, window: Mapping[str, Evidence]) -> dict[str, Alarm]:
        findings = defaultdict(list)
        for place in PLACES:
            if evidence := window.get(f"_{place}"):
                for (slot, names), (fired, *numbers) in zip(
                    evidence.checks, evidence.rows.tolist(), strict=True
                ):
                    if fired:
                        findings[slot].append(Finding(place, numbers, names))
        fired = [(CATALOGUE[slot], findings[slot]) for slot in sorted(findings)]
        return {
            f"_{check.alarm}": Alarm(check.alarm, check.explain(found, self._config))
            for check, found in fired
        }

    def on_report(self, record: Record, reporter: Reporter) -> None:
        for alarm in record.alarms:
            if any(alarm.name == check.alarm for check in self._checks.values()):
                if self._config.action == "raise":
                    raise AlarmError(alarm.message)
                if self._config.action == "stop":
                    reporter.stop(f"the alarm {alarm.name} fired")


def _remembered(signals: Signals, memory: Mapping[str, Memory]) -> dict[str, Memory]:
    """Of ignored checks too, so that a checkpoint fits whichever are on."""
    return {
        check.alarm: check.remember(signals, memory.get(check.alarm, {}))
        for check in CATALOGUE
        if check.remember
    }
