"""Takes packets off the device, runs the host half of callbacks, and feeds the loggers."""

import atexit
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Self

import jax

from rollscope.core.errors import InputError
from rollscope.core.host.delivery import Delivery
from rollscope.core.host.interrupts import exit_on_sigterm, signals_deferred
from rollscope.core.host.pace import Pace, interval_for, warn_of_fixed_interval
from rollscope.core.host.runs import Runs, Settings
from rollscope.core.host.seeds import summarize_groups
from rollscope.core.host.stopwatch import Arrival, Stopwatch
from rollscope.core.logger import Logger, RunInfo, checked_loggers
from rollscope.core.records import Record
from rollscope.core.settings import flattened, plain, unpacked
from rollscope.core.signals.devices import for_any_seed
from rollscope.core.traced.members import Member
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.packet import Packet
from rollscope.core.traced.streaming import Numbers, to_host
from rollscope.reducers.tree import Tree


class Reporter:
    """The host side of a run. Use it as a context manager, so that the last reports are written.

    Among several hosts, only process 0 starts its loggers.

    Args:
        config: Hyperparameters for the trackers: a dict, or a config object such as a `Namespace`.
        total_steps: For the progress bar, and for `report_every="auto"` to spread a short run's reports.
        run_id: The trackers' identity of a run that is resumed: the earlier reporter's `run_id`.
        resume_step: The step from which it continues. What was logged after it is void.
        runs: The settings of each vmapped run, in row-major order. Runs that differ only in `seed` are a
            group, which is named by the settings that vary and has a summary of its own.

    Attributes:
        step: The step of the latest record.
        stop_reason: Set when a callback asks the loop to stop.
        pace: Says when a report is due, for a loop that drains only then.
    """

    def __init__(
        self,
        monitor: Monitor,
        loggers: Logger | Iterable[Logger],
        *,
        config: object = None,
        total_steps: int | None = None,
        run_id: str | None = None,
        resume_step: int | None = None,
        runs: Iterable[Settings] | None = None,
    ) -> None:
        self.monitor = monitor
        self._runs = Runs(runs)
        self.run_id = run_id or RunInfo().id
        self.step = resume_step or 0
        self.stop_reason: str | None = None
        self.arrival: Arrival | None = None
        self._unread: Packet | None = None
        self._merged: Packet | None = None
        self._early: list[tuple[list[Record], tuple[int, ...] | None]] | None = []
        self._streamed = self._closed = False
        self._errors: list[BaseException] = []
        self._host_seconds = 0.0
        self._lock = threading.RLock()  # streamed packets arrive in the runtime's threads
        self._started: list[Member] = []
        self._sigterm = exit_on_sigterm()

        loggers = checked_loggers(loggers)
        info = RunInfo(unpacked(config) or {}, total_steps, self.run_id, resume_step)
        self.stopwatch = Stopwatch()
        self.pace = Pace(monitor.report_every, total_steps, self.step, self.stopwatch.training_seconds)
        try:
            # Callbacks go first, so that one which refuses to run leaves no run in the trackers.
            for member in monitor.members.values():
                with member.blamed():
                    member.callback.on_start(self)
                self._started.append(member)
            self.delivery = Delivery(loggers if jax.process_index() == 0 else [], info)
        except BaseException:
            self._end()
            raise
        atexit.register(self.close)  # the last packet may still be waiting to be read
        early, self._early = self._early, None
        for records, shape in early:
            self._send(records, shape)

    @signals_deferred()
    def report(self, packet: Packet) -> None:
        """Hand over a packet without waiting for it: one that is still being computed is read next time."""
        self._check_open()
        if isinstance(packet.words, jax.core.Tracer):
            raise InputError("`report` runs on the host. Inside a compiled loop, call `stream`.")
        packet = jax.tree.map(_on_this_host, packet)
        if packet.window:
            self._merge(packet)
        else:
            earlier, self._unread = self._unread, packet
            if earlier:
                self._read(earlier)
            self._read_merged()
            if getattr(packet.words, "is_ready", lambda: True)():
                self._read_unread()
            else:
                jax.copy_to_host_async(packet)
        self._raise_first_error()

    def stream(self, packet: Packet | Mapping[str, Tree], step: int | jax.Array | None = None) -> None:
        """Report from inside `jit`, `scan`, `vmap` or `pmap`, while the loop runs.

        Such a loop cannot be stopped from here: a callback's exception is raised by `flush` or `close`.

        Args:
            packet: From `Monitor.drain`. Or single numbers by key, to `log` for each run.
            step: Of those numbers. By default, that of the latest packet.
        """
        self._streamed = True
        self._sigterm.release()  # no exception can leave a compiled loop, so SIGTERM would wait for its end
        if isinstance(packet, Mapping):
            numbers = Numbers.of(packet, step, self.monitor.replica_axes)
            to_host(numbers, self._read_numbers, self.monitor.replica_axes)
            return
        if packet.window:
            warn_of_fixed_interval(1, "Give a number, or let monitored_scan choose one from the length.")
        send = partial(to_host, packet.sealed(), self._read, self.monitor.replica_axes)
        is_always_due = packet.window or self.monitor.report_every == 1
        # A device that skipped the send would leave the other runs' devices waiting for its packet.
        has_runs_on_devices = set(jax.sharding.get_abstract_mesh().manual_axes) - {*self.monitor.replica_axes}
        # Outside a trace, a `cond` compiles at every call.
        if is_always_due or has_runs_on_devices or not isinstance(packet.words, jax.core.Tracer):
            send()
        else:
            jax.lax.cond(for_any_seed(packet.due.any()), send, lambda: None)

    @signals_deferred()
    def log(
        self, values: Mapping[str, object] | Sequence[Mapping[str, object]], step: int | None = None
    ) -> None:
        """Log finished values as they are: numbers, text, or a `Histogram`, `Table` or `Video`.

        Args:
            values: One mapping, or one for each run. Inside `vmap`, use `stream`.
            step: By default, that of the latest packet.
        """
        self._check_open()
        self._read_unread()
        if step is None and self._merged:
            step = self._merged.latest_step()
        at = self.step if step is None else int(step)
        if isinstance(values, Mapping):
            self._log([values], at, None)
        else:
            self._log(values, at, (len(values),))
        self._raise_first_error()

    def stop(self, reason: str) -> None:
        """Ask the loop to stop. The trainer obeys; a loop of your own checks `stop_reason`."""
        self.stop_reason = self.stop_reason or reason

    def settings_of(self, run: int) -> dict[str, object]:
        """Give a run's own settings over the shared config, by dotted path."""
        return {**dict(flattened(plain(self.delivery.info.config), ".")), **self._runs.settings_of(run)}

    @property
    def logging_seconds(self) -> float:
        """Host time that went into decoding, callbacks and the loggers' workers."""
        return self._host_seconds + self.delivery.busy_seconds

    @signals_deferred()
    def wait(self) -> None:
        """Wait for the device, and read every packet that was handed over."""
        if self._streamed:
            jax.effects_barrier()
        self._read_merged()
        self._read_unread()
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
            self._end()
            atexit.unregister(self.close)
            if self._errors:
                self.delivery.ending = self.delivery.ending or "failed"
            self.delivery.close()
        self._raise_first_error()

    def __enter__(self) -> Self:
        self._sigterm.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Exception as later:
            if error is None:
                raise
            error.add_note(f"Closing the reporter then raised {later!r}.")
        finally:
            self._sigterm.release()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This reporter is closed.")

    def _end(self) -> None:
        for member in self._started:
            with self._keeping_error_of(member):
                member.callback.on_end(self)
        self._closed = True
        self.stopwatch.stop()

    def _merge(self, packet: Packet) -> None:
        """Add an update to those since the last report, and report them if that is due."""
        self._read_unread()
        if self._merged and self._merged.words.shape == packet.words.shape:
            # Waiting for the update before keeps the host's clock in step with the device.
            self._merged = jax.block_until_ready(self._merged).followed_by(packet)
        elif packet.words.ndim > 1 and len(updates := list(packet.by_time())) != 1:
            self._read_stacked(updates)
            return
        else:
            self._read_merged()
            self._merged = packet.lengthened()
        if self.pace.due():
            self._read_merged()

    def _read_stacked(self, updates: Sequence[Packet]) -> None:
        every = interval_for(len(updates))
        warn_of_fixed_interval(every, "monitored_scan would merge these updates as it goes, in less memory.")
        self._read_merged()
        for start in range(0, len(updates), every):
            first, *rest = updates[start : start + every]
            self._read(reduce(Packet.followed_by, rest, first.lengthened()))

    def _read_unread(self) -> None:
        packet, self._unread = self._unread, None
        if packet:
            self._read(packet)

    def _read_merged(self) -> None:
        packet, self._merged = self._merged, None
        if packet:
            self._read(jax.block_until_ready(packet).sealed())

    def _read(self, packet: Packet) -> None:
        asked = time.perf_counter()
        packet = jax.device_get(packet)
        with self._lock:
            started, seconds = time.perf_counter(), self.stopwatch.training_seconds()
            if records := self.monitor.decode(packet, self._errors):
                self.arrival = Arrival(records[-1].step, seconds)
                self._send(records, packet.run_shape() if records[-1].num_runs > 1 else ())
                writing = self.delivery.seconds_per_record * (len(records) + (records[-1].num_runs > 1))
                self.pace.note(records, time.perf_counter() - asked + writing)
            self._host_seconds += time.perf_counter() - started

    def _read_numbers(self, numbers: Numbers) -> None:
        values, step, shape = numbers.by_run()
        self._log(values, self.step if step is None else step, shape)

    def _log(self, values: Sequence[Mapping[str, object]], step: int, shape: tuple[int, ...] | None) -> None:
        with self._lock:
            self.arrival = None
            records = [Record(step, run=run, num_runs=len(values)).add(own) for run, own in enumerate(values)]
            self._send(records, shape)

    def _send(self, records: list[Record], shape: tuple[int, ...] | None) -> None:
        """Show records to the callbacks and the loggers. `shape` is that of the runs, or None."""
        if self._early is not None:  # from `on_start`, before there is a logger
            self._early.append((records, shape))
            return
        self._runs.label(records, shape, self._errors)
        for position, record in enumerate(records):
            self.step = max(self.step, record.step)
            for member in self._started:
                if member.overrides("on_report"):
                    with self._keeping_error_of(member):
                        member.callback.on_report(record, self)
            self.delivery.send(record)
            if record.run == record.num_runs - 1:
                for summary in summarize_groups(records[position - record.run : position + 1]):
                    self.delivery.send(summary)

    @contextmanager
    def _keeping_error_of(self, member: Member) -> Iterator[None]:
        """Keep a callback's exception until the records at hand are with the loggers."""
        try:
            with member.blamed():
                yield
        except (Exception, SystemExit) as error:
            self._errors.append(error)
        del self._errors[1:]

    def _raise_first_error(self) -> None:
        if self._errors:
            error = self._errors[0]
            self._errors.clear()
            raise error


def _on_this_host(leaf: jax.Array) -> jax.Array:
    """Take this host's copy of a packet, which it may then merge and seal at its own pace."""
    is_shared = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable and leaf.is_fully_replicated
    return leaf.addressable_data(0) if is_shared else leaf
