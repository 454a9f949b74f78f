"""Progress and alarms on standard error."""

import sys
import time
from typing import TYPE_CHECKING

from rollscope.core.host.delivery import place_of
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import SUMMARY_RUN, Record
from rollscope.loggers.names import HEADLINES

if TYPE_CHECKING:
    from rollscope.loggers.progress_bar import ProgressBar

LINE_SECONDS = 10.0
OTHER_KEYS_SHOWN = 4


class ConsoleLogger(Logger):
    """A progress bar with the headline values, alarms as they come, and the run's summary.

    In a log file or a notebook it prints a plain line every ten seconds instead. With several seeds it shows
    their summary.
    """

    prints_alarms = True

    def __init__(self) -> None:
        self._bar: ProgressBar | None = None
        self._is_stale = False
        self._diagnosis = ""

    def start(self, info: RunInfo) -> None:
        from rollscope.loggers.progress_bar import ProgressBar

        self._total_steps = info.total_steps
        self._step = info.resume_step or 0
        self._latest: dict[str, float] = {}
        self._seed_shown: int | None = None
        self._next_line_at = 0.0
        self._bar = ProgressBar.on_terminal(self._step, info.total_steps)

    def write(self, record: Record) -> None:
        for alarm in record.alarms:
            self._print(_printable(f"Alarm {alarm.name} at {place_of(record)}: {alarm.message}"))
        # The first seed stands in for the summary until there is one.
        if self._seed_shown is None or (record.run == SUMMARY_RUN and self._seed_shown != SUMMARY_RUN):
            self._seed_shown, self._latest = record.run, {}
        if record.run != self._seed_shown:
            return
        self._num_runs = record.num_runs
        self._step = max(self._step, record.step)
        for key in (HEADLINES.keys() & record.scalars.keys()) or self._other_keys(record):
            for shown in (key, f"{key}/ci_low", f"{key}/ci_high"):
                if shown in record.scalars:
                    self._latest[shown] = record.scalars[shown]
        self._is_stale = True

    def write_diagnosis(self, text: str, step: int) -> None:
        self._diagnosis = text  # it goes below the last progress

    def flush(self) -> None:
        if self._bar or time.monotonic() >= self._next_line_at:
            self._show()

    def close(self) -> None:
        try:
            self._show()
        finally:
            if self._bar:
                bar, self._bar = self._bar, None
                bar.close()
        diagnosis, self._diagnosis = self._diagnosis, ""
        if diagnosis:
            self._print(_printable(diagnosis))

    def _other_keys(self, record: Record) -> list[str]:
        """What to show of a loop that has no headline keys."""
        return [key for key in record.scalars if not key.endswith(("/ci_low", "/ci_high"))][:OTHER_KEYS_SHOWN]

    def _show(self) -> None:
        if not self._is_stale:
            return
        self._is_stale = False
        if self._bar:
            self._bar.update(self._step, self._values())
            return
        progress = f"step {self._step:,}"
        if self._total_steps:
            progress += f" of {self._total_steps:,} ({self._step / self._total_steps:.0%})"
        self._print(f"{progress}  {self._values()}".rstrip())
        self._next_line_at = time.monotonic() + LINE_SECONDS

    def _values(self) -> str:
        latest = self._latest
        labels = {key: label for key, label in HEADLINES.items() if key in latest}
        others = (key for key in latest if not key.endswith(("/ci_low", "/ci_high")))
        parts = []
        for key, label in (labels or {key: key for key in list(others)[:OTHER_KEYS_SHOWN]}).items():
            low, high = latest.get(f"{key}/ci_low"), latest.get(f"{key}/ci_high")
            has_interval = low is not None and high is not None and "return" in key
            interval = f" [{_short(low or 0)}, {_short(high or 0)}]" if has_interval else ""
            parts.append(f"{label} {_short(latest[key])}{interval}")
        if self._num_runs > 1:
            is_summary = self._seed_shown == SUMMARY_RUN
            parts.insert(0, f"IQM of {self._num_runs} seeds:" if is_summary else f"seed {self._seed_shown}:")
        return _printable("  ".join(parts))

    def _print(self, line: str) -> None:
        if self._bar:
            self._bar.print_above(line)
        else:
            print(line, file=sys.stderr, flush=True)


def _short(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _printable(text: str) -> str:
    """Spell out control characters, so that text cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
