"""Records rows and samples inside jit, hands them to `diagnosis` on the host, and acts on its alarms."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from rollscope.callbacks.health.carry import HealthCarry, HostLink
from rollscope.callbacks.health.nonfinite import SEARCHES
from rollscope.callbacks.health.rows import ROWS
from rollscope.callbacks.health.sampling import sampled
from rollscope.callbacks.part import Part
from rollscope.core.callback import PLACES, Host, RunFollower, Signals
from rollscope.core.records import Record
from rollscope.diagnosis.alarms import CONSEQUENCES, REMARKS, AlarmName
from rollscope.diagnosis.algorithms import TELLING_PATHS
from rollscope.diagnosis.config import AlarmError, HealthConfig
from rollscope.diagnosis.memory import Memories
from rollscope.diagnosis.notes import SIXTEEN_BITS
from rollscope.diagnosis.report import Evidence, judge
from rollscope.diagnosis.watches import GENERAL_WATCHES, WATCHES
from rollscope.reducers.reducer import Reducer
from rollscope.reducers.rings import First, Peaks, Ring

_PATHS = sorted({path for watch in WATCHES for path in watch.needs} | {*TELLING_PATHS})


class _Labels(Reducer):
    """What the shapes of a signal's example say, which costs the device nothing. See `Evidence`."""

    names: tuple[str, ...] = struct.field(pytree_node=False)
    given: tuple[str, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, signals: Signals) -> Self:
        layers = signals.activations.hidden if signals.activations else signals.params or ()
        outputs = (signals.rollout.value, signals.rollout.log_prob) if signals.rollout else signals.given
        floats = [leaf for leaf in jax.tree.leaves(outputs) if jnp.issubdtype(leaf.dtype, jnp.floating)]
        is_narrow = any(leaf.dtype.itemsize < 4 for leaf in floats)
        given = (*filter(signals.has, _PATHS), *[SIXTEEN_BITS] * is_narrow)
        return cls(signals.gradients.names if signals.gradients else tuple(layers), given)

    def merge(self, later: Self) -> Self:
        return self


class Health(Part, RunFollower):
    """Each signal gives a row for each update, the report's first NaN, and a part of the rare samples."""

    uses = PLACES

    def __init__(self, config: HealthConfig) -> None:
        self._config, self._memories = config, Memories()
        self._settings_of: Callable[[int], Mapping[str, object]] = lambda run: {}

    @property
    def expects(self) -> tuple[str, ...]:
        watches = (watch for watch in GENERAL_WATCHES if watch.alarm not in self._config.ignore)
        return tuple(path for watch in watches for path in watch.needs)

    def ignoring(self, alarms: Iterable[AlarmName]) -> Self:
        """Make a copy in which these alarms are off too."""
        health = copy.copy(self)
        health._config = self._config.model_copy(update={"ignore": (*self._config.ignore, *alarms)})
        return health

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
        return carry, {
            f"_rows/{place}": ring.of(clock.update, row | {"nonfinite": is_faulty}, stamp),
            f"_fault/{place}": First.of(0, fault, moment, is_faulty),
            f"_labels/{place}": _Labels.of(signals),
            **{f"_sample/{name}": part for name, part in parts.items()},
        }

    def summarize_run(self, window: Mapping[str, Any], run: int) -> dict[str, object]:
        signals = {
            place: Evidence(window[f"_rows/{place}"], window[f"_fault/{place}"], labels.names, labels.given)
            for place in PLACES
            if (labels := window.get(f"_labels/{place}"))
        }
        parts = {key.partition("/")[2]: ring for key, ring in window.items() if key.startswith("_sample/")}
        verdicts = judge(signals, parts, self._memories, run, self._settings_of, self._config)
        return {f"_{index}": each for index, each in enumerate(verdicts)}

    def on_start(self, reporter: Host) -> None:
        self._settings_of = reporter.settings_of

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
        self._settings_of = lambda run: {}

    def state_dict(self) -> dict[str, Any]:
        return self._memories.saved()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memories.load(state)
