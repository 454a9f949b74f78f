"""Runs the catalogue's checks and audits inside jit, and acts on their alarms."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.callbacks.health.audits.ledger import Showing, blank_ledger, booked
from rollscope.callbacks.health.catalogue import (
    AUDITS,
    CHECKS,
    FIRST_MEMORIES,
    GENERAL_CHECKS,
    NOTES,
)
from rollscope.callbacks.health.evidence import Evidence, Outlook
from rollscope.callbacks.health.latch import SLOTS, has_fired, latched, open_latch
from rollscope.callbacks.health.verdicts import alarms_and_states
from rollscope.callbacks.part import Part
from rollscope.core.callback import PLACES, Signals
from rollscope.core.host.reporter import Reporter
from rollscope.core.records import Alarm, CheckState, Record
from rollscope.core.signals.algorithms import TELLING_PATHS
from rollscope.core.traced.state import Growing
from rollscope.diagnosis.alarms import CONSEQUENCES, REMARKS
from rollscope.diagnosis.config import AlarmError, HealthConfig
from rollscope.reducers.kernels import placed
from rollscope.reducers.reducer import Reducer


class Health(Part):
    """Its carry is the latch, the memory that the checks share, and each measure's ledger and memory."""

    uses = PLACES

    def __init__(self, config: HealthConfig) -> None:
        self._config = config
        self._checks = {slot: check for slot, check in enumerate(CHECKS) if check.alarm not in config.ignore}
        self._audits = [audit for audit in AUDITS if audit.alarm not in config.ignore]
        self._measures = {measure.name: measure for audit in self._audits for measure in audit.measures}
        self._needs = sorted({path for each in (*CHECKS, *AUDITS) for path in each.needs} | {*TELLING_PATHS})

    @property
    def wishes(self) -> tuple[str, ...]:
        return tuple(
            path for check in self._checks.values() if check in GENERAL_CHECKS for path in check.needs
        )

    def init(self, signals: Signals) -> Growing:
        carry = Growing(latch=open_latch())
        for first_memory in FIRST_MEMORIES:
            carry.update(first_memory(signals))
        for name, measure in self._measures.items():
            memory = jnp.zeros(measure.memory, float)
            if signals.has(measure.place) and (
                sums := jax.eval_shape(partial(measure.take, signals), memory).sums
            ):
                carry[f"{name}_ledger"] = blank_ledger(sums)
                carry.update({f"{name}_memory": memory} if memory.size else {})
        return carry

    def observe(self, carry: Growing, signals: Signals) -> tuple[Growing, dict[str, Reducer]]:
        (place,), carry = signals.given, Growing(carry)
        for needs, note, alarm in NOTES:
            if alarm not in self._config.ignore and all(map(signals.has, needs)):
                carry.update(
                    {name: new.astype(carry[name].dtype) for name, new in note(signals, carry).items()}
                )
        window = {**self._check(carry, signals), **self._audit(carry, signals)}
        flags = None
        if place not in ("minibatch", "gradients"):
            flags = jnp.append(signals.clock.update <= 1, has_fired(carry["latch"])[: len(CHECKS)])
        return carry, {**window, f"_outlook/{place}": Outlook(tuple(filter(signals.has, self._needs)), flags)}

    def _check(self, carry: Growing, signals: Signals) -> dict[str, Evidence]:
        readings = {
            slot: reading
            for slot, check in self._checks.items()
            if all(map(signals.has, check.needs[:1]))
            and (reading := check.read(signals, self._config, carry))
        }
        if not readings:
            return {}
        patience, (place,) = self._config.patience, signals.given
        looked, waits, repeats = np.zeros(SLOTS, bool), np.zeros(SLOTS, np.int32), np.zeros(SLOTS, bool)
        for slot in readings:
            wait = CHECKS[slot].wait
            looked[slot], waits[slot] = True, patience if wait == "patience" else wait
            repeats[slot] = not CHECKS[slot].needs
        bad = placed({slot: reading.bad for slot, reading in readings.items()}, SLOTS, bool)
        carry["latch"], fires = latched(
            carry["latch"], signals.clock.update, bad, looked, waits, repeats, patience
        )
        return {f"_evidence/{place}": Evidence.of(readings, fires)}

    def _audit(self, carry: Growing, signals: Signals) -> dict[str, Showing]:
        showings = {}
        for name, measure in self._measures.items():
            if not signals.has(measure.place) or (ledger := carry.get(f"{name}_ledger")) is None:
                continue
            sums, memory = measure.take(signals, carry.get(f"{name}_memory", jnp.zeros(0)))
            if jax.eval_shape(blank_ledger, sums).shape == ledger.shape:  # or it came without some fields
                carry[f"{name}_ledger"] = booked(ledger, sums, signals.clock.update, measure.fades)
                carry.update({} if memory is None else {f"{name}_memory": memory})
                showings[f"_showing/{name}"] = Showing.of(sums, ledger, carry[f"{name}_ledger"])
        return showings

    def summarize(self, window: Mapping[str, Any]) -> dict[str, Alarm | CheckState]:
        def of_kind(kind: str) -> dict[str, Any]:
            return {key.removeprefix(kind): value for key, value in window.items() if key.startswith(kind)}

        found = alarms_and_states(
            of_kind("_evidence/"), of_kind("_showing/"), of_kind("_outlook/").values(), self._config
        )
        return {f"_{index}": each for index, each in enumerate(found)}

    def on_report(self, record: Record, reporter: Reporter) -> None:
        for alarm in record.alarms:
            if alarm.name in CONSEQUENCES and alarm.name not in (*REMARKS, *self._config.ignore):
                if self._config.action in ("raise", "stop"):
                    reporter.delivery.ending = "alarm"
                if self._config.action == "raise":
                    raise AlarmError(alarm.message)
                if self._config.action == "stop":
                    reporter.stop(f"the alarm {alarm.name} fired")
