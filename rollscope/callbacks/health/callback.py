"""Records rows and samples inside jit, hands them to `diagnosis` on the host, and acts on its alarms."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.carry import HealthCarry, HostLink
from rollscope.callbacks.health.nonfinite import SEARCHES
from rollscope.callbacks.health.rows import ROWS
from rollscope.callbacks.health.sampling import sampled, samples_between
from rollscope.callbacks.part import Part
from rollscope.core.callback import PLACES, Host, RunFollower, Signals
from rollscope.core.records import CheckState, Record
from rollscope.core.signals.algorithms import TELLING_PATHS, could_give
from rollscope.diagnosis.alarms import CONSEQUENCES, REMARKS, causes_first
from rollscope.diagnosis.config import AlarmError, HealthConfig
from rollscope.diagnosis.memory import Memories
from rollscope.diagnosis.nonfinite import blame
from rollscope.diagnosis.notes import SIXTEEN_BITS
from rollscope.diagnosis.watches import GENERAL_WATCHES, WATCHES
from rollscope.reducers.reducer import Reducer
from rollscope.reducers.rings import First, Peaks, Ring

_PATHS = sorted({path for watch in WATCHES for path in watch.needs} | {*TELLING_PATHS})


class Health(Part, RunFollower):
    """Each signal gives a row for each update, the report's first NaN, and a part of the rare samples."""

    uses = PLACES

    def __init__(self, config: HealthConfig) -> None:
        self._config, self._memories = config, Memories()
        self._host: Host | None = None

    @property
    def expects(self) -> tuple[str, ...]:
        watches = (watch for watch in GENERAL_WATCHES if watch.alarm not in self._config.ignore)
        return tuple(path for watch in watches for path in watch.needs)

    def init(self, signals: Signals) -> HealthCarry:
        return HealthCarry.start(HostLink(self._memories))

    def observe(self, carry: HealthCarry, signals: Signals) -> tuple[HealthCarry, dict[str, Reducer]]:
        (place,), clock = signals.given, signals.clock
        carry, row = ROWS[place](signals, carry.replace(host=HostLink(self._memories), tick=carry.tick + 1))
        bits = sum(jnp.ravel(jnp.float32(each))[-1].view(jnp.uint32) for each in row.values())
        carry = carry.replace(origin=jnp.where(clock.update <= 0, 31 * carry.origin + bits, carry.origin))
        carry, parts = sampled(signals, carry)

        is_faulty, fault = SEARCHES[place](signals) if "nonfinite" not in self._config.ignore else (False, {})
        stamp = {"tick": carry.tick, "origin": carry.origin}
        moment = {"update": clock.update, "minibatch": clock.minibatch + 1}
        moment |= {"step_low": clock.steps.low, "step_high": clock.steps.high}
        ring = Peaks if place in ("minibatch", "gradients") else Ring
        rows = ring.of(clock.update, row | {"nonfinite": is_faulty}, stamp, labels=_array_names(signals))
        first = First.of(0, fault, moment, when=is_faulty, labels=_given(signals))
        samples = {f"_sample/{name}": part for name, part in parts.items()}
        return carry, {f"_rows/{place}": rows, f"_fault/{place}": first, **samples}

    def summarize_run(self, window: Mapping[str, Any], run: int) -> dict[str, object]:
        places = [place for place in PLACES if f"_rows/{place}" in window]
        given = frozenset(path for place in places for path in window[f"_fault/{place}"].labels)

        def rows_of(kind: str, place: str) -> list[dict[str, Any]]:
            about = {"names": window[f"_rows/{place}"].labels, "given": given}
            return [{"update": row["key"], **row, **about} for row in window[f"_{kind}/{place}"].rows()]

        rows = {place: rows_of("rows", place) for place in places}
        if not (ticks := sorted((row["tick"], row["origin"]) for own in rows.values() for row in own)):
            return {}
        (first_tick, _), (last_tick, origin) = ticks[0], ticks[-1]
        memory = self._memories.for_report(f"{run}:{origin}", first_tick)
        parts = {
            key.removeprefix("_sample/"): ring for key, ring in window.items() if key.startswith("_sample/")
        }
        samples, memory.tick = samples_between(parts, memory.tick, last_tick), last_tick

        faults = {place: row for place in places for row in rows_of("fault", place)}
        faulty = [fault["update"] for fault in faults.values()]  # a long report may have lost their rows
        messages, states = memory.watch(rows, faulty, given, self._config), []
        if "nonfinite" in messages:
            messages["nonfinite"] = blame(faults)
        if samples:
            settings = self._host.settings_of(run) if self._host else {}
            improved = memory.notes.improved if "rollout" in given else None
            bugs, stages = memory.replay(samples, settings, improved, self._config)
            messages, states = messages | bugs, [*stages, *self._not_run(given)]
        alarms = causes_first(messages, memory.standing) if messages else []
        return {f"_{index}": each for index, each in enumerate([*alarms, *states])}

    def _not_run(self, given: Collection[str]) -> Iterator[CheckState]:
        lacking = defaultdict(list)
        for watch in WATCHES:
            lacking[watch.alarm].append([path for path in watch.needs if path not in given])
        for alarm, ways in lacking.items():
            fewest = min(ways, key=len)
            applies = all(could_give(path, given.__contains__) for path in fewest)
            if fewest and applies and alarm not in self._config.ignore:
                yield CheckState(alarm, "not run", ", ".join(fewest))

    def on_start(self, reporter: Host) -> None:
        self._host = reporter

    def on_report(self, record: Record, reporter: Host) -> None:
        for alarm in record.alarms:
            if alarm.name in CONSEQUENCES and alarm.name not in (*REMARKS, *self._config.ignore):
                if self._config.action in ("raise", "stop"):
                    reporter.delivery.ending = "alarm"
                if self._config.action == "raise":
                    raise AlarmError(alarm.message)
                if self._config.action == "stop":
                    reporter.stop(f"the alarm {alarm.name} fired")

    def on_end(self, reporter: Host) -> None:
        self._host = None

    def state_dict(self) -> dict[str, Any]:
        return self._memories.saved()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memories.load(state)


def _given(signals: Signals) -> list[str]:
    """List the paths that a signal has, and `SIXTEEN_BITS` if the network's part of it has such floats."""
    outputs = (signals.rollout.value, signals.rollout.log_prob) if signals.rollout else signals.given
    floats = [leaf for leaf in jax.tree.leaves(outputs) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return [*filter(signals.has, _PATHS), *[SIXTEEN_BITS] * any(leaf.dtype.itemsize < 4 for leaf in floats)]


def _array_names(signals: Signals) -> Iterable[str]:
    if signals.gradients:
        return signals.gradients.names
    return signals.activations.hidden if signals.activations else signals.params or ()
