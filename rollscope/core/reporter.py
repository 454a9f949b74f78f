"""Takes packets off the device, runs the host half of callbacks, and feeds the loggers."""

import atexit
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import jax
from jax.custom_batching import custom_vmap

from rollscope.core.delivery import Delivery
from rollscope.core.devices import on_first_device
from rollscope.core.errors import InputError
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.monitor import Monitor
from rollscope.core.packet import Packet
from rollscope.core.records import Record
from rollscope.core.seeds import summarize_seeds
from rollscope.core.stopwatch import Stopwatch


@dataclass(frozen=True)
class Arrival:
    """When a packet reached the host, in env steps and in seconds of training."""

    step: int
    seconds: float


class Reporter:
    """The host side of a run. Use it as a context manager, so that the last reports are written.

    Among several hosts, only process 0 starts its loggers.

    Args:
        config: Hyperparameters for the trackers.
        total_steps: For the progress bar.
        run_id: The trackers' identity of a run that is resumed: the earlier reporter's `run_id`.
        resume_step: The step from which it continues. What was logged after it is void.

    Attributes:
        step: The step of the latest record.
        stop_reason: Set when a callback asks the loop to stop.
    """

    def __init__(
        self,
        monitor: Monitor,
        loggers: Iterable[Logger],
        *,
        config: Mapping[str, Any] | None = None,
        total_steps: int | None = None,
        run_id: str | None = None,
        resume_step: int | None = None,
    ) -> None:
        self.monitor = monitor
        self.run_id = run_id or RunInfo().id
        self.step = resume_step or 0
        self.stop_reason: str | None = None
        self.arrival: Arrival | None = None
        self._pending: Packet | None = None
        self._streamed = self._closed = False
        self._errors: list[Exception] = []
        self._host_seconds = 0.0
        self._lock = threading.RLock()  # streamed packets arrive in the runtime's threads
        self._reacting = [member for member in monitor.members.values() if member.overrides("on_report")]

        loggers = list(loggers)
        if strangers := [logger for logger in loggers if not isinstance(logger, Logger)]:
            raise InputError(f"Expected instances of rollscope.loggers.Logger, not {strangers[0]!r}.")
        for member in monitor.members.values():
            with member.blamed():
                member.callback.on_start(self)
        info = RunInfo(config or {}, total_steps, self.run_id, resume_step)
        self.delivery = Delivery(loggers if jax.process_index() == 0 else [], info)
        self.stopwatch = Stopwatch()
        atexit.register(self.close)  # the last packet may still be waiting to be read

    def report(self, packet: Packet) -> None:
        """Hand over a packet without waiting for it: one that is still being computed is read next time."""
        self._check_open()
        if isinstance(packet.words, jax.core.Tracer):
            raise InputError("`report` runs on the host. Inside a compiled loop, call `stream`.")
        earlier, self._pending = self._pending, packet
        if earlier:
            self._read(earlier)
        words: Any = packet.words
        if not hasattr(words, "is_ready") or words.is_ready():
            self._read_pending()
        elif words.is_fully_addressable:
            words.copy_to_host_async()
        self._raise_first_error()

    def stream(self, packet: Packet) -> None:
        """Report from inside `jit`, `scan` or `vmap`, while the loop runs.

        Such a loop cannot be stopped from here: a callback's exception is raised by `flush` or `close`.
        """
        self._streamed = True

        @custom_vmap
        def send(words: jax.Array) -> tuple[()]:
            jax.debug.callback(lambda words: self._read(packet.replace(words=words)), words)
            return ()

        # Without this rule each seed would arrive alone, with no way to tell which it is.
        send.def_vmap(lambda size, batched, words: (send(words), ()))
        send(packet.only_if(on_first_device(self.monitor.axis_name)).words)  # every device has a copy

    def log(self, values: Mapping[str, Any] | Sequence[Mapping[str, Any]], step: int | None = None) -> None:
        """Log finished values as they are: numbers, text, or a `Histogram`, `Table` or `Video`.

        Args:
            values: One mapping, or one for each seed.
            step: By default, that of the latest report.
        """
        self._check_open()
        self._read_pending()
        runs = [values] if isinstance(values, Mapping) else values
        at = self.step if step is None else int(step)
        with self._lock:
            self.arrival = None
            self._send([Record(at, run=run, num_runs=len(runs)).add(own) for run, own in enumerate(runs)])
        self._raise_first_error()

    def stop(self, reason: str) -> None:
        """Ask the loop to stop. The trainer obeys; a loop of your own checks `stop_reason`."""
        self.stop_reason = self.stop_reason or reason

    @property
    def logging_seconds(self) -> float:
        """Host time that went into decoding, callbacks and the loggers' workers."""
        return self._host_seconds + self.delivery.busy_seconds

    def wait(self) -> None:
        """Wait for the device, and read every packet that was handed over."""
        if self._streamed:
            jax.effects_barrier()
        self._read_pending()
        self._raise_first_error()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the device, then keep the time of this block, such as an evaluation, out of the rate."""
        self.wait()
        with self.stopwatch.paused():
            yield

    def flush(self) -> None:
        """Also wait, with a deadline, until the loggers have written everything."""
        try:
            self.wait()
        finally:
            self.delivery.flush()

    def close(self) -> None:
        """Write what is left, within a deadline, and close the loggers. A second call does nothing."""
        if self._closed:
            return
        try:
            self.wait()
        finally:
            for member in self.monitor.members.values():
                self._guarded(member.blamed, member.callback.on_end, self)
            self._closed = True
            atexit.unregister(self.close)
            self.stopwatch.stop()
            self.delivery.close()
        self._raise_first_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Exception as later:
            if error is None:
                raise
            error.add_note(f"Closing the reporter then raised {later!r}.")

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This reporter is closed.")

    def _read_pending(self) -> None:
        packet, self._pending = self._pending, None
        if packet:
            self._read(packet)

    def _read(self, packet: Packet) -> None:
        packet = jax.device_get(packet)
        with self._lock:
            started, seconds = time.perf_counter(), self.stopwatch.training_seconds()
            if records := self.monitor.decode(packet, self._errors):
                self.arrival = Arrival(records[-1].step, seconds)
                self._send(records)
            self._host_seconds += time.perf_counter() - started

    def _send(self, records: Sequence[Record]) -> None:
        for position, record in enumerate(records):
            self.step = max(self.step, record.step)
            for member in self._reacting:
                self._guarded(member.blamed, member.callback.on_report, record, self)
            self.delivery.send(record)
            if record.run == record.num_runs - 1 > 0:
                self.delivery.send(summarize_seeds(records[position - record.run : position + 1]))

    def _guarded(self, blamed: Callable[[], Any], hook: Callable[..., None], *arguments: Any) -> None:
        """Keep a callback's exception until the records at hand are with the loggers."""
        try:
            with blamed():
                hook(*arguments)
        except Exception as error:
            self._errors.append(error)
        del self._errors[1:]

    def _raise_first_error(self) -> None:
        if self._errors:
            error = self._errors[0]
            self._errors.clear()
            raise error
