"""Carries records to loggers, so that no logger can stop the run or another logger."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Self

from rollscope.core.host.ending import ExceptionWatch
from rollscope.core.host.pace import Durations
from rollscope.core.host.scores import Scoreboard
from rollscope.core.logger import Ending, Logger, Outcome, RunInfo, checked_loggers
from rollscope.core.masking import masked
from rollscope.core.records import Record, seed_of

log = logging.getLogger("rollscope")

MAX_RECORDS = 1000
MAX_BYTES = 64 * 2**20
GATHER_SECONDS = 0.25
FLUSH_SECONDS = 1.0
CLOSE_SECONDS = 30.0


class Delivery:
    """Starts the loggers and gives each a bounded queue and a worker thread.

    When a queue is full, `send` waits for half of it to clear, so a burst loses nothing. A logger that cannot
    do that within its patience is left behind: its oldest records are dropped and nothing waits for it,
    until it has caught up.

    A worker lets records gather for a moment. Written one by one between updates, each would find cold caches
    and wake the tracker's own threads, which costs more.

    Attributes:
        ending: How the run ended, where the exception at `close`, or the lack of one, would not show it.
    """

    def __init__(self, loggers: Iterable[Logger], info: RunInfo) -> None:
        loggers = checked_loggers(loggers)
        with ExitStack() as started:
            for logger in loggers:
                logger.start(info)
                started.callback(_close_quietly, logger)
            started.pop_all()
        self._channels = [_Channel(logger) for logger in loggers]
        self.info = info
        self.ending: Ending | None = None
        self.scoreboard = Scoreboard(info.resume_step)
        self._watch = ExceptionWatch()
        self._closed = False
        # Exit hooks run last in, first out: this one precedes any that a tracker added in `start`.
        atexit.register(self.close)

    @property
    def busy_seconds(self) -> float:
        """Time that the workers have spent in their loggers, in total."""
        return sum(channel.busy_seconds for channel in self._channels)

    @property
    def seconds_per_record(self) -> float:
        """What a record has lately cost all the loggers together."""
        return sum(channel.writes.typical for channel in self._channels)

    @property
    def dropped(self) -> int:
        """Records that did not reach a logger, summed over the loggers."""
        return sum(channel.dropped for channel in self._channels)

    def send(self, record: Record) -> None:
        """Queue the record for every logger. They share it, so it must not change afterwards."""
        if self._closed:
            raise RuntimeError("The loggers are closed and take no more records.")
        if record.alarms and not any(channel.shows_alarms for channel in self._channels):
            for alarm in record.alarms:
                log.warning("%s at %s: %s", alarm.name, place_of(record), alarm.message)
        self.scoreboard.add(record)
        size = _rough_bytes(record)
        for channel in self._channels:
            channel.put(record, size)

    def send_diagnosis(self, text: str, step: int, group: str, level: int) -> None:
        """Keep a summary for the loggers until they close. If none prints it, log it at `level`."""
        if not any(channel.shows_diagnosis for channel in self._channels):
            log.log(level, "%s", text)
        for channel in self._channels:
            channel.diagnoses[group] = text, step

    def flush(self, timeout: float | None = None) -> None:
        """Wait until what was sent is readable: `timeout` seconds at most, or each logger's patience."""
        began = time.monotonic()
        for channel in self._channels:
            channel.request_flush()
        for channel in self._channels:
            channel.await_flush(began, timeout)

    def close(self, timeout: float | None = None) -> None:
        """Write what is queued and close the loggers. What is left at the deadline is dropped."""
        if self._closed:
            return
        outcomes, began = self.scoreboard.outcomes(), time.monotonic()
        for channel in self._channels:
            channel.request_close(self.ending or self._watch.ending(), outcomes)
        # If Ctrl-C cuts this wait short, the exit hook takes it up again.
        for channel in self._channels:
            channel.await_close(began, timeout)
        self._closed = True
        atexit.unregister(self.close)
        for channel in self._channels:
            channel.show_losses()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def place_of(record: Record) -> str:
    """Name the step, and the run where there are several, for a message."""
    seed = seed_of(record)
    parts = (f"step {record.step:,}", "" if seed is None else f"seed {seed}", record.group)
    return " of ".join(filter(None, parts))


class _Channel:
    """One logger's queue and worker."""

    def __init__(self, logger: Logger) -> None:
        self.busy_seconds = 0.0
        self.writes = Durations()
        self._dropped = 0
        self.diagnoses: dict[str, tuple[str, int]] = {}
        self._logger = logger
        self._name = type(logger).__name__
        self._patience = logger.patience
        self._changed = threading.Condition()
        self._queue: deque[tuple[Record, int]] = deque()
        self._bytes = 0
        self._sent = 0
        self._taken = 0  # records that have left the queue, to be written or dropped
        self._flush_wanted = 0  # these two count records, as `_taken` does
        self._flushed = 0
        self._waited_seconds = 0.0
        self._writing = self._behind = self._failing = self._closing = self._abandoned = False
        self._shown: set[str] = set()
        self._worker = threading.Thread(target=self._work, name=f"rollscope-{self._name}", daemon=True)
        self._worker.start()

    @property
    def dropped(self) -> int:
        return self._dropped + self._logger.lost

    @property
    def shows_alarms(self) -> bool:
        return self._logger.prints_alarms and not (self._behind or self._failing)

    @property
    def shows_diagnosis(self) -> bool:
        return self.shows_alarms and type(self._logger).write_diagnosis is not Logger.write_diagnosis

    def put(self, record: Record, size: int) -> None:
        with self._changed:
            if self._fill() >= 1:
                began = time.monotonic()
                self._wait_unless_behind(lambda: self._fill() <= 0.5, began)
                self._waited_seconds += time.monotonic() - began
            while self._fill() >= 1:
                self._take()
                self._dropped += 1
            self._queue.append((record, size))
            self._bytes += size
            self._sent += 1
            if len(self._queue) == 1 or self._is_urgent():
                self._changed.notify_all()

    def request_flush(self) -> None:
        with self._changed:
            self._flush_wanted = self._sent
            self._changed.notify_all()

    def await_flush(self, began: float, timeout: float | None) -> None:
        with self._changed:
            wanted = self._flush_wanted

            def is_flushed() -> bool:
                return self._flushed >= wanted or self._abandoned

            if timeout is None:
                self._wait_unless_behind(is_flushed, began)
            elif not self._changed.wait_for(is_flushed, _seconds_left(began, timeout)):
                self._show_once("flush", f"did not flush within {timeout:g} s.")

    def request_close(self, ending: Ending, outcomes: Sequence[Outcome]) -> None:
        with self._changed:
            self._closing, self._ending, self._outcomes = True, ending, outcomes
            self._changed.notify_all()

    def await_close(self, began: float, timeout: float | None) -> None:
        timeout = max(CLOSE_SECONDS, self._patience) if timeout is None else timeout
        self._worker.join(_seconds_left(began, timeout))
        with self._changed:
            if self._worker.is_alive() and not self._abandoned:
                self._abandoned = True
                self._dropped += len(self._queue) + self._writing
                self._queue.clear()
                self._show_once("close", f"did not close within {timeout:g} s.")

    def show_losses(self) -> None:
        if self.dropped:
            self._show_once("lost", f"lost {self.dropped:,} of {self._sent:,} records.")
        if self._waited_seconds:
            level = logging.WARNING if self._waited_seconds >= 1 else logging.INFO
            log.log(level, "The run waited %.1f s for %s.", self._waited_seconds, self._name)

    def _wait_unless_behind(self, is_done: Callable[[], bool], began: float) -> None:
        if not self._behind and not self._changed.wait_for(is_done, _seconds_left(began, self._patience)):
            self._behind = True
            self._show_once(
                "behind",
                f"kept the run waiting for {self._patience:g} s. The run goes on without waiting, and the "
                "logger's oldest records are dropped while its queue is full. Reporting less often may help.",
            )

    def _fill(self) -> float:
        return max(len(self._queue) / MAX_RECORDS, self._bytes / MAX_BYTES)

    def _take(self) -> Record:
        record, size = self._queue.popleft()
        self._bytes -= size
        self._taken += 1
        return record

    def _work(self) -> None:
        flush_at = 0.0
        while True:
            with self._changed:
                if not self._queue:
                    unflushed = self._flushed < self._taken
                    self._changed.wait_for(self._has_work, flush_at - time.monotonic() if unflushed else None)
                    self._changed.wait_for(self._is_urgent, GATHER_SECONDS if self._queue else 0)
                if self._closing and not self._queue:
                    break
                record = self._take() if self._queue else None
                self._writing = record is not None
                taken = self._taken
                if self._fill() <= 0.5:
                    self._changed.notify_all()
            if record is not None:
                self._write(record)
            if self._flushed < self._flush_wanted <= taken or time.monotonic() >= flush_at:
                self._flush(taken)
                flush_at = time.monotonic() + FLUSH_SECONDS
        for group, (text, step) in self.diagnoses.items():
            self._call(self._logger.write_diagnosis, text, step, group)
        if self._outcomes:
            self._call(self._logger.write_outcomes, self._outcomes)
        self._call(self._logger.write_ending, self._ending)
        self._flush(self._taken)
        self._call(self._logger.close)

    def _has_work(self) -> bool:
        return bool(self._queue) or self._is_urgent()

    def _is_urgent(self) -> bool:
        return self._closing or self._flushed < self._flush_wanted or self._fill() >= 0.25

    def _write(self, record: Record) -> None:
        # A failure may pass, as a full disk does, so every record gets its own try.
        before = self.busy_seconds
        self._failing = not self._call(self._logger.write, record)
        self.writes.add(self.busy_seconds - before)
        with self._changed:
            self._writing = False
            if self._failing and not self._abandoned:
                self._dropped += 1

    def _flush(self, taken: int) -> None:
        self._call(self._logger.flush)
        with self._changed:
            self._flushed = taken
            if not self._queue:
                self._behind = False
            self._changed.notify_all()

    def _call(self, method: Callable[..., None], *arguments: object) -> bool:
        began = time.perf_counter()
        try:
            method(*arguments)
        except BaseException as error:  # a logger's `sys.exit` would end the worker without a word
            cause = masked(f"{type(error).__name__}: {error}")  # it may quote a URL with a password
            self._show_once("error", f"failed, and the run goes on: {cause}")
            log.debug("%s failed", self._name, exc_info=True)
            return False
        finally:
            self.busy_seconds += time.perf_counter() - began
        return True

    def _show_once(self, topic: str, message: str) -> None:
        if topic not in self._shown:
            self._shown.add(topic)
            log.warning("%s %s", self._name, message)


def _close_quietly(logger: Logger) -> None:
    """Close without hiding the error that made it necessary."""
    try:
        logger.close()
    except Exception:
        log.debug("%s failed to close", type(logger).__name__, exc_info=True)


def _seconds_left(began: float, timeout: float) -> float:
    return min(max(began + timeout - time.monotonic(), 0), threading.TIMEOUT_MAX)


def _rough_bytes(record: Record) -> int:
    values = len(record.scalars) + 32 * len(record.histograms)
    values += sum(len(table.rows) * len(table.columns) for table in record.tables.values())
    media = (item if isinstance(item, str) else item.gif for item in record.media.values())
    return 64 * values + sum(map(len, media))
