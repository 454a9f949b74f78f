"""The summary at the end of a run, which is what `rollscope diagnose` says of its records."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from rollscope.callbacks.part import Part
from rollscope.core.callback import Host
from rollscope.core.records import Record
from rollscope.core.settings import plain
from rollscope.diagnosis.findings.history import Histories
from rollscope.diagnosis.summary import diagnoses_of
from rollscope.diagnosis.text import as_text, headlines_of

log = logging.getLogger("rollscope")


class HealthSummary(Part):
    """Sums up a run at its end. It reads each record one report late, when all values are in it."""

    def __init__(self) -> None:
        self._histories, self._run_id = Histories(), ""
        self._unread: Record | None = None
        self._has_reports = self._failed = False

    def on_start(self, reporter: Host) -> None:
        continues = reporter.run_id == self._run_id and self._histories.last_step <= reporter.step
        if not continues:
            self._histories, self._run_id = Histories(), reporter.run_id
        self._has_reports = self._failed = False

    def on_report(self, record: Record, reporter: Host) -> None:
        self._catch_up()
        self._unread, self._has_reports = record, True

    def on_end(self, reporter: Host) -> None:
        self._catch_up()
        if self._has_reports and not self._failed:
            with self._sparing_the_run():
                for each in diagnoses_of(self._histories, plain(reporter.delivery.info.config)):
                    # Alarms were warnings when they fired.
                    has_news = any(finding.kind == "finding" for finding in each.findings)
                    level = logging.WARNING if has_news else logging.INFO
                    reporter.delivery.send_diagnosis(as_text(each), each.last_step, each.group, level)
                    reporter.delivery.scoreboard.headlines[each.group] = headlines_of(each)

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        with self._sparing_the_run():
            return {"run_id": self._run_id, "histories": msgspec.to_builtins(self._histories, str_keys=True)}
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._sparing_the_run():
            self._histories = msgspec.convert(state["histories"], Histories, str_keys=True)
            self._run_id = state["run_id"]

    def _catch_up(self) -> None:
        record, self._unread = self._unread, None
        if record and not self._failed:
            with self._sparing_the_run():
                self._histories.add(record)

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed = True
            log.warning("The run's summary failed, and the run goes on: %r", error)
            log.debug("The run's summary failed", exc_info=True)
