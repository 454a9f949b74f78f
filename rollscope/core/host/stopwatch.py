"""Wall time, less what went into compiling and into pauses such as evaluation."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax.monitoring


class Arrival(NamedTuple):
    """When a packet reached the host, in env steps and in seconds of training."""

    step: int
    seconds: float


class Spans:
    """The total length of time spans, of which a later one may enclose earlier ones."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._open_to_merging: list[tuple[float, float]] = []

    def add(self, start: float, end: float) -> None:
        while self._open_to_merging and self._open_to_merging[-1][1] > start:
            inner_start, inner_end = self._open_to_merging.pop()
            self.seconds -= inner_end - inner_start
            start = min(start, inner_start)
        self._open_to_merging.append((start, end))
        self.seconds += end - start

    def settle(self) -> None:
        """Forget the spans so far, which nothing will enclose any more."""
        self._open_to_merging.clear()


class Stopwatch:
    """Listens to JAX's own compile events, so it needs no help from the loop."""

    def __init__(self) -> None:
        self._started = time.time()  # the clock of JAX's events
        self.compiling, self._not_training = Spans(), Spans()
        jax.monitoring.register_event_time_span_listener(self._on_event)

    def _on_event(self, event: str, start_time: float, end_time: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):
            self.compiling.add(start_time, end_time)
            self._not_training.add(start_time, end_time)

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.time()
        try:
            yield
        finally:
            self._not_training.add(start, time.time())
            self._not_training.settle()

    def training_seconds(self) -> float:
        return time.time() - self._started - self._not_training.seconds

    def stop(self) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._on_event)
