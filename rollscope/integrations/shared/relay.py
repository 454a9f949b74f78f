"""What the integrations share: from the hooks of another library's loop to a `Reporter`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rollscope.callbacks.episodes.finished import Episode
from rollscope.callbacks.episodes.live import Episodes
from rollscope.callbacks.metrics import MetricsCallback
from rollscope.core.callback import Callback, Host, Preset, Signals
from rollscope.core.errors import InputError
from rollscope.core.levels import Level
from rollscope.core.logger import Logger, checked_loggers
from rollscope.core.records import Record
from rollscope.core.reporter import Reporter
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.state import MonitorState
from rollscope.integrations.shared.coverage import Coverage
from rollscope.integrations.shared.tally import Tally
from rollscope.reducers.tree import Tree

Metrics = Level | str | MetricsCallback
Reduced = Mapping[Level, Mapping[str, object]]
"""Numbers that the loop has reduced itself, under the flag that turns them on. `NONE` is always on."""

READS_PARAMS = Level.WEIGHTS | Level.LAYERS | Level.HEALTH


class Relay:
    """One watched loop. It may run several times, and a run that starts above step 0 continues the last."""

    reporter: Reporter

    def __init__(self, loggers: Iterable[Logger], metrics: Metrics, coverage: Coverage | None) -> None:
        if not isinstance(metrics, Metrics):
            raise InputError(f"`metrics` must be a Level, text or a MetricsCallback, not {metrics!r}.")
        self._loggers = checked_loggers(loggers)
        self.metrics = metrics if isinstance(metrics, MetricsCallback) else MetricsCallback(metrics)
        self._run_id: str | None = None
        self._coverage = coverage
        if coverage:
            coverage.announce(self.metrics.level)

    def wants(self, flags: Level) -> bool:
        """Whether any of the flags is on."""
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
        axis_name: str | None = None,
    ) -> Iterator[None]:
        """Start the loggers. However the block ends, report what is left and close them.

        Args:
            finished_episodes: The loop hands episodes to `update`, so they are not counted from rollouts.
            callbacks: They may correct a record before the diagnosis reads it.
        """
        resumed = bool(step and self._run_id)
        if not resumed:
            self._tally = Tally(self.metrics)
        self._counts_episodes = finished_episodes and self.wants(Level.EPISODES)
        self._additions = _Additions()
        self._state: MonitorState | None = None
        self.step, self._unreported = step, False
        self._preset = _WhatIsThere(self.metrics, (Episodes,) if finished_episodes else ())
        self.monitor = Monitor([*callbacks, self._preset, self._additions], axis_name=axis_name)
        self.reporter = Reporter(
            self.monitor,
            self._loggers,
            config=config,
            total_steps=total_steps,
            run_id=self._run_id if resumed else None,
            resume_step=step if resumed else None,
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
        episodes: Iterable[Episode] = (),
        samples: Mapping[str, Sequence[float]] | None = None,
        **signals: Tree,
    ) -> None:
        """Take one update, which ended at `step`, and report if that is due.

        Args:
            reduced: What the loop has reduced itself. See `Tally.add_reduced`.
            samples: Values by key, for series whose number and length change from update to update.
            **signals: For `Monitor.observe`.
        """
        self._state, self.step = self._observed(step, signals), step
        self._tally.add(episodes if self._counts_episodes else (), samples or {})
        for flag, values in reduced.items():
            if flag in self.metrics.level:
                self._tally.add_reduced(values)
        self._unreported = True
        if self.reporter.pace.due():
            self.report()

    def report(self) -> None:
        """Report now, if there has been an update since the last time."""
        if self._state is None or not self._unreported:
            return
        values = self._tally.drain(with_episodes=self._counts_episodes)
        self._unreported = False
        self._state, packet = self.monitor.drain(self._state, force=True)
        self.reporter.wait()  # a streamed packet that is under way must not take these values
        self._additions.values = self._kept(values)
        self.reporter.report(packet)
        self.reporter.wait()

    def log(self, values: Mapping[str, object], step: int) -> None:
        """Log what belongs to one moment, such as an evaluation, whether or not a report is due."""
        if kept := self._kept(values):
            self.reporter.log(kept, step)

    def _observed(self, step: int, signals: Mapping[str, Tree]) -> MonitorState:
        state = self._state or self.monitor.init(step=self.step, **signals).for_forced_drains()
        return self.monitor.observe(state, step=step, **signals)

    def _kept(self, values: Mapping[str, object]) -> dict[str, object]:
        return {key: value for key, value in values.items() if value is not None and self.metrics.keeps(key)}


class _WhatIsThere(Preset):
    """The parts of a `MetricsCallback` whose signals are given.

    Attributes:
        gives_notice: Whether to name the signals that are missing, where no `Coverage` has done so.
    """

    gives_notice = False

    def __init__(self, metrics: MetricsCallback, without: tuple[type[Callback], ...]) -> None:
        self._metrics, self.report_every = metrics, metrics.report_every
        self.parts = [part for part in metrics.parts if not isinstance(part, without)]

    def select(self, signals: Signals) -> Sequence[Callback]:
        if self.gives_notice:
            return self._metrics.select(signals)
        return [part for part in self.parts if all(map(signals.has, part.needs))]

    def keeps(self, key: str) -> bool:
        return self._metrics.keeps(key)


class _Additions(Callback):
    """Puts the host's values into the next record, so that an update makes one record."""

    def __init__(self) -> None:
        self.values: dict[str, object] = {}

    def on_report(self, record: Record, reporter: Host) -> None:
        values, self.values = self.values, {}
        record.add(values)
