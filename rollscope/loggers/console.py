"""Progress and alarms on standard error."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rollscope.core.host.delivery import place_of
from rollscope.core.host.scores import outcome_text
from rollscope.core.logger import Logger, Outcome, RunInfo
from rollscope.core.records import SUMMARY_RUN, Record, seed_of
from rollscope.core.wording import printable

if TYPE_CHECKING:
    from rollscope.loggers.progress_bar import ProgressBar

LINE_SECONDS = 10.0
OTHER_KEYS_SHOWN = 4
GROUPS_SHOWN = 12
_SHOWN = {
    "episode/return/mean": "return",
    "eval/episode/return/mean": "eval return",
    "episode/length/mean": "length",
    "losses/actor/mean": "actor loss",
    "losses/critic/mean": "critic loss",
    "policy/approx_kl/mean": "KL",
    "throughput/train_sps": "steps/s",
}


class ConsoleLogger(Logger):
    """A progress bar with the headline values, alarms as they come, and the run's summary.

    In a log file or a notebook it prints a plain line every ten seconds instead. With several seeds it shows
    their summary, and in a sweep one for each group.
    """

    prints_alarms = True

    def __init__(self) -> None:
        self._bar: ProgressBar | None = None
        self._is_stale = False
        self._closing_texts: list[str] = []

    def start(self, info: RunInfo) -> None:
        from rollscope.loggers.progress_bar import ProgressBar

        self._total_steps = info.total_steps
        self._step = info.resume_step or 0
        self._latest: dict[str, Record] = {}  # the latest values of the run that stands for each group
        self._next_line_at = 0.0
        self._bar = ProgressBar.on_terminal(self._step, info.total_steps)

    def write(self, record: Record) -> None:
        for alarm in record.alarms:
            self._print(_printable(f"Alarm {alarm.name} at {place_of(record)}: {alarm.message}"))
        # The first seed stands in for the summary until there is one.
        shown = self._latest.get(record.group)
        if shown is None or (record.run == SUMMARY_RUN and shown.run != SUMMARY_RUN):
            shown = self._latest[record.group] = replace(record, scalars={})
        if record.run == shown.run:
            shown.scalars.update(record.scalars)
            self._step, self._is_stale = max(self._step, record.step), True

    def write_diagnosis(self, text: str, step: int, group: str) -> None:
        self._closing_texts.append(text)  # they go below the last progress

    def write_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        if all(outcome.score is None for outcome in outcomes):
            return
        heading = "Final score (the return over the last tenth of the steps"
        heading += ", as the seeds' IQM with a 95% interval)" if outcomes[0].seeds > 1 else ")"
        if len(outcomes) == 1:
            self._closing_texts.append(f"{heading}: {outcome_text(outcomes[0])}")
        else:
            rows = (f"  {outcome.group}: {outcome_text(outcome)}" for outcome in outcomes)
            self._closing_texts.append("\n".join([f"{heading}, best first:", *rows]))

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
        texts, self._closing_texts = self._closing_texts, []
        for text in texts:
            self._print(_printable(text))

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
        lines = list(map(_line_of, self._latest.values()))
        if len(lines) > GROUPS_SHOWN:
            lines[GROUPS_SHOWN - 1 :] = [f"and {len(lines) - GROUPS_SHOWN + 1} more groups"]
        return _printable("\n  ".join([""] * (len(lines) > 1 and not self._bar) + lines))

    def _print(self, line: str) -> None:
        if self._bar:
            self._bar.print_above(line)
        else:
            print(line, file=sys.stderr, flush=True)


def _line_of(record: Record) -> str:
    """Write a run's headline values, or else the first few that it has."""
    values, seed = record.scalars, seed_of(record)
    who = (
        f"IQM of {record.num_runs} seeds"
        if record.run == SUMMARY_RUN
        else ""
        if seed is None
        else f"seed {seed}"
    )
    heading = ", ".join(filter(None, (record.group, who)))
    parts = [f"{heading}:"] if heading else []
    labels = {key: label for key, label in _SHOWN.items() if key in values}
    others = [key for key in values if not key.endswith(("/ci_low", "/ci_high"))]
    for key in labels or others[:OTHER_KEYS_SHOWN]:
        parts.append(f"{labels.get(key, key)} {_short(values[key])}")
        if "return" in key and {f"{key}/ci_low", f"{key}/ci_high"} <= values.keys():
            parts[-1] += f" [{_short(values[f'{key}/ci_low'])}, {_short(values[f'{key}/ci_high'])}]"
    return "  ".join(parts)


def _short(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _printable(text: str) -> str:
    """Spell out control characters, so that text cannot steer the terminal."""
    return "\n".join(map(printable, text.split("\n")))
