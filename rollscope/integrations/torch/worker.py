"""Runs the monitor in a thread of its own and on the CPU, so that a PyTorch loop never waits for JAX."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import jax

from rollscope.core.callback import Callback, Host
from rollscope.core.host.stopwatch import Arrival
from rollscope.core.records import Record

_MOST_JOBS, _MOST_BYTES = 64, 2**27
"""Of a batch. While the thread works on one, as when it compiles, the loop may fill the next."""


def keep_jax_off_the_gpu() -> jax.Device | None:
    """Have JAX start only its CPU back end, and give that device, unless JAX was told which to use."""
    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")
    return jax.local_devices(backend="cpu")[0] if "cpu" in jax.config.values["jax_platforms"] else None


class Worker(Callback):
    """Does each update's job, and dates its report by when the loop ended that update.

    Args:
        seconds: How long to gather jobs for a batch. Code that runs several times in a row takes less time.
    """

    def __init__(self, seconds: float) -> None:
        self._thread, self._seconds = ThreadPoolExecutor(1, "rollscope-monitor"), seconds
        self._jobs: list[tuple[Callable[[], None], float]] = []
        self._batch: list[Future[None]] = []
        self._bytes, self._next_batch, self._ended_at = 0, 0.0, 0.0

    def submit(self, job: Callable[[], None], nbytes: int) -> None:
        """Queue a job that holds this much memory, and raise the error of any earlier one."""
        now = time.perf_counter()
        self._jobs.append((job, now))
        self._bytes += nbytes
        is_due = now >= self._next_batch and all(each.done() for each in self._batch[-1:])
        if is_due or len(self._jobs) >= _MOST_JOBS or self._bytes >= _MOST_BYTES:
            self._next_batch = now + self._seconds
            self.start_batch()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Do every job, however the block ends. The last need no thread, which may be gone at exit."""
        try:
            with self._thread:
                yield
            for each in self._batch:
                each.result()
        finally:
            for job in self._jobs:
                self._do(*job)

    def on_report(self, record: Record, reporter: Host) -> None:
        if reporter.arrival:
            reporter.arrival = Arrival(record.step, self._ended_at)

    def start_batch(self) -> None:
        """Hand over the queued jobs, and wait for those before them."""
        earlier, self._batch = self._batch, [self._thread.submit(self._do, *job) for job in self._jobs]
        self._jobs, self._bytes = [], 0
        for each in earlier:
            each.result()

    def _do(self, job: Callable[[], None], ended_at: float) -> None:
        self._ended_at = ended_at
        job()
