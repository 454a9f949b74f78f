"""Takes whole updates from the hooks of a loop to a `Reporter`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import jax
import numpy as np

from rollscope.callbacks.episodes.finished import Episode
from rollscope.callbacks.episodes.live import Episodes
from rollscope.callbacks.health.callback import Health
from rollscope.callbacks.metrics import MetricsCallback
from rollscope.core.callback import Callback, Host, Preset, Signals
from rollscope.core.errors import InputError
from rollscope.core.levels import Level
from rollscope.core.logger import Logger, checked_loggers
from rollscope.core.records import Record
from rollscope.core.reporter import Reporter
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.state import MonitorState
from rollscope.core.traced.updates import init_for_updates
from rollscope.diagnosis.alarms import AlarmName
from rollscope.integrations.shared.coverage import Coverage
from rollscope.integrations.shared.tally import Tally
from rollscope.reducers.counter import Counter
from rollscope.reducers.tree import Tree

Metrics = Level | str | MetricsCallback
Reduced = Mapping[Level, Mapping[str, object]]
"""Numbers that the loop has reduced itself, under the flag that turns them on. `NONE` is always on."""

READS_OBS = Level.ROLLOUT_OBS | Level.HEALTH
READS_PARAMS = Level.WEIGHTS | Level.LAYERS | Level.HEALTH
READS_SAMPLES = Level.ACTOR_EXTRA | Level.CRITIC_EXTRA | Level.HEALTH
"""The flags that read the arrays of a minibatch."""


class Relay:
    """One watched loop. It may run several times, and a run that starts above step 0 continues the last.

    Args:
        coverage: That of the library which owns the loop, or None for a loop of the user's own.

    Attributes:
        device: Where the monitor's state lives, or None for JAX's default.
    """

    reporter: Reporter
    device: jax.Device | None = None

    def __init__(self, loggers: Iterable[Logger], metrics: Metrics, coverage: Coverage | None) -> None:
        if not isinstance(metrics, Metrics):
            raise InputError(f"`metrics` must be a Level, text or a MetricsCallback, not {metrics!r}.")
        self.loggers, self._coverage = checked_loggers(loggers), coverage
        self.metrics = metrics if isinstance(metrics, MetricsCallback) else MetricsCallback(metrics)
        self._run_id: str | None = None
        if coverage:
            coverage.announce(self.metrics.level)

    def wants(self, flags: Level) -> bool:
        """Say whether any of the flags is on."""
        return bool(flags & self.metrics.level)

    @contextmanager
    def running(
        self,
        config: object,
        *,
        total_steps: int | None = None,
        step: int = 0,
        finished_episodes: bool = False,
        callbacks: Sequence[Callback] = (),
        ignore: Sequence[AlarmName] = (),
        axis_name: str | None = None,
    ) -> Iterator[None]:
        """Start the loggers. However the block ends, report what is left and close them.

        Args:
            finished_episodes: The loop hands episodes to `update`, so they are not counted from rollouts.
            callbacks: They may correct a record before the diagnosis reads it.
            ignore: Alarms that would be false for this loop.
        """
        is_resumed = bool(step and self._run_id)
        if not is_resumed:
            self._tally, self._run_id = Tally(self.metrics), None
        self.step, self._is_unreported = step, False
        self._state: MonitorState | None = None
        self._layout: object = None
        self._blanks: dict[object, MonitorState] = {}
        self._observe = jax.jit(self._add_update, donate_argnums=0)
        self._preset = _AvailableParts(self.metrics, (Episodes,) if finished_episodes else (), ignore)
        self._additions = _Additions(self._coverage)
        self.monitor = Monitor([*callbacks, self._preset, self._additions], axis_name=axis_name)
        self.reporter = Reporter(
            self.monitor,
            self.loggers,
            config=config,
            total_steps=total_steps,
            run_id=self._run_id,
            resume_step=step if is_resumed else None,
        )
        self._run_id = self.reporter.run_id
        with self.reporter:
            try:
                yield
            finally:
                self.report()

    def update(
        self,
        step: int,
        reduced: Reduced,
        *,
        episodes: Iterable[Episode] | None = None,
        env_metrics: Mapping[str, Iterable[float]] | None = None,
        **signals: Tree,
    ) -> None:
        """Take one update, which ended at `step`, and report if that is due.

        Args:
            env_metrics: Values by name, for series whose number and length change from update to update.
            **signals: For `Monitor.observe`, as pytrees of arrays. The minibatches come stacked, and those
                after the last that has a valid sample are padding.
        """
        signals = {name: signal for name, signal in signals.items() if signal is not None}
        if signals or not self._state:
            self._fit_state_to(signals)
        self._state = self._observe(self._state, signals, np.array(divmod(step, 2**32), np.uint32))
        self.step, self._is_unreported = step, True
        if episodes is not None and self.wants(Level.EPISODES):
            self._tally.add_episodes(episodes)
        if env_metrics and self.wants(Level.ENV_METRICS):
            self._tally.add_samples({f"env/{name}": values for name, values in env_metrics.items()})
        for flag, values in reduced.items():
            if flag in self.metrics.level:
                self._tally.add_reduced(values)
        if self.reporter.pace.due():
            self.report()

    def report(self) -> None:
        """Report now, if there has been an update since the last time."""
        if not (self._state and self._is_unreported):
            return
        self._is_unreported = False
        self._state, packet = self.monitor.drain(self._state, force=True)
        self.reporter.wait()  # a streamed packet that is under way must not take these values
        self._additions.values = self._kept(self._tally.drain())
        self.reporter.report(packet)
        self.reporter.wait()

    def log(self, values: Mapping[str, object], step: int) -> None:
        """Log what belongs to one moment, such as an evaluation, whether or not a report is due."""
        if kept := self._kept(values):
            self.reporter.log(kept, step)

    def _kept(self, values: Mapping[str, object]) -> dict[str, object]:
        return {key: value for key, value in values.items() if value is not None and self.metrics.keeps(key)}

    def _fit_state_to(self, signals: Mapping[str, Tree]) -> None:
        """Change to another state when the signals do, as when learning starts or a first score arrives."""
        leaves, structure = jax.tree.flatten(signals)
        layout = (structure, *((leaf.shape, leaf.dtype) for leaf in leaves))
        if layout == self._layout:
            return
        self.report()
        if layout not in self._blanks:
            self._blanks[layout] = self._blank_state(signals)
        blank, self._layout = self._blanks[layout], layout
        # Open episodes, counters and baselines carry on.
        kept = dict(jax.tree.leaves_with_path(self._state.carry)) if self._state else {}
        carry = jax.tree.map_with_path(lambda path, leaf: kept.get(path, leaf), blank.carry)
        self._state = jax.device_put(jax.tree.map(np.array, blank.replace(carry=carry)), self.device)

    def _blank_state(self, signals: Mapping[str, Tree]) -> MonitorState:
        """Make a first state. Each array of zeros would be a kernel to compile, so NumPy makes those."""
        steps = len(signals["minibatch"].valid) if "minibatch" in signals else 0
        self._preset.gives_notice = bool(steps) and not self._coverage  # not before learning has begun
        start = jax.jit(lambda given: init_for_updates(self.monitor, given, 1).for_forced_drains(steps))
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), start.eval_shape(signals))
        return zeros.replace(carry=jax.device_get(jax.jit(lambda given: start(given).carry)(signals)))

    def _add_update(self, state: MonitorState, signals: Mapping[str, Tree], step: jax.Array) -> MonitorState:
        """Observe an update in the order in which data flows. `step` is a high and a low word."""
        observe, rest = self.monitor.observe, dict(signals)
        acting = {name: rest.pop(name, None) for name in ("rollout", "activations")}
        state = observe(state, step=Counter(step[1], step[0]), **acting)
        if stacked := rest.pop("minibatch", None):
            is_taken = stacked.valid.reshape(len(stacked.valid), -1).any(axis=1)
            state = jax.lax.fori_loop(
                0,
                (np.arange(1, len(is_taken) + 1) * is_taken).max(),
                lambda at, state: observe(state, minibatch=jax.tree.map(lambda leaf: leaf[at], stacked)),
                state,
            )
        return observe(state, **rest)


class _AvailableParts(Preset):
    """The parts of a `MetricsCallback` whose signals are given.

    Attributes:
        gives_notice: Whether to name the signals that are missing, where no `Coverage` has done so.
    """

    gives_notice = False

    def __init__(
        self, metrics: MetricsCallback, without: tuple[type[Callback], ...], ignore: Sequence[AlarmName]
    ) -> None:
        self._metrics, self.report_every = metrics, metrics.report_every
        parts = (part for part in metrics.parts if not isinstance(part, without))
        self.parts = [part.ignoring(ignore) if isinstance(part, Health) else part for part in parts]

    def select(self, signals: Signals) -> Sequence[Callback]:
        if self.gives_notice:
            self._metrics.select(signals)  # it warns or raises, but its parts ignore no alarms
        return [part for part in self.parts if all(map(signals.has, part.needs))]

    def keeps(self, key: str) -> bool:
        return self._metrics.keeps(key)


class _Additions(Callback):
    """Puts the host's values into the next record, so that an update makes one record.

    It also keeps the stages from asking a library's user for signals, which only the library could give.
    """

    def __init__(self, coverage: Coverage | None) -> None:
        self._coverage = coverage
        self.values: dict[str, object] = {}

    def on_report(self, record: Record, reporter: Host) -> None:
        values, self.values = self.values, {}
        record.add(values)
        for index, each in enumerate(record.stages if self._coverage else ()):
            if each.status == "not judged" and re.search(r"\b(Rollout|Minibatch)\.", each.detail):
                record.stages[index] = replace(each, detail="the library does not show what it needs")
