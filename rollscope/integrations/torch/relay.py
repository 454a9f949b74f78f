"""Runs the monitor in a thread of its own and on the CPU, so that a PyTorch loop never waits for JAX."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import jax
import numpy as np
import torch

from rollscope.core.callback import Callback, Host
from rollscope.core.host.stopwatch import Arrival
from rollscope.core.logger import Logger
from rollscope.core.records import Record
from rollscope.core.traced.state import MonitorState
from rollscope.core.traced.updates import init_for_updates
from rollscope.integrations.shared.coverage import Coverage
from rollscope.integrations.shared.relay import Metrics, Reduced, Relay
from rollscope.integrations.torch.network import is_distributed
from rollscope.reducers.counter import Counter
from rollscope.reducers.tree import Tree

_WAITING_UPDATES, _WAITING_BYTES = 128, 2**28
"""How far the loop may run ahead, as it does while the monitor compiles."""


def keep_jax_off_the_gpu() -> None:
    """Have JAX start only its CPU back end. This does nothing if it has started, or was told which to use."""
    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")


class BackgroundRelay(Relay):
    """Takes whole updates as NumPy arrays, with their minibatches stacked. Only rank 0 has loggers."""

    def __init__(self, loggers: Iterable[Logger], metrics: Metrics, coverage: Coverage | None) -> None:
        is_silent = is_distributed() and torch.distributed.get_rank() > 0
        super().__init__([] if is_silent else loggers, metrics, coverage)
        keep_jax_off_the_gpu()
        has_cpu = "cpu" in jax.config.values["jax_platforms"]
        self._device = jax.local_devices(backend="cpu" if has_cpu else None)[0]

    @contextmanager
    def in_background(self, config: object, total_steps: int | None, step: int) -> Iterator[None]:
        """Start the loggers and the thread. However the block ends, every update is reported."""
        self._clock = _LoopClock()
        self._waiting: deque[Future[None]] = deque()
        self._blanks: dict[object, MonitorState] = {}
        self._layout: object = None
        self._observe: Callable[..., MonitorState] = jax.jit(self._add_update, donate_argnums=0)
        with (
            self.running(config, total_steps=total_steps, step=step, callbacks=[self._clock]),
            ThreadPoolExecutor(1, "rollscope-monitor") as self._thread,
        ):
            yield
            while self._waiting:
                self._waiting.popleft().result()

    def submit(
        self, step: int, reduced: Reduced, samples: Mapping[str, Tree], signals: Mapping[str, Tree]
    ) -> None:
        """Queue an update, and raise the error of any earlier one."""
        seconds = time.perf_counter()

        def work() -> None:
            self._clock.seconds = seconds
            with jax.default_device(self._device):
                self.update(step, reduced, samples=samples, **signals)

        self._waiting.append(self._thread.submit(work))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(signals))
        most = min(_WAITING_UPDATES, max(_WAITING_BYTES // size, 2))
        while self._waiting and (self._waiting[0].done() or len(self._waiting) > most):
            self._waiting.popleft().result()

    def report(self) -> None:
        with jax.default_device(self._device):
            super().report()

    def _observed(self, step: int, signals: Mapping[str, Tree]) -> MonitorState:
        signals = {name: signal for name, signal in signals.items() if signal is not None}
        leaves, structure = jax.tree.flatten(signals)
        layout = (structure, *((leaf.shape, leaf.dtype) for leaf in leaves))
        if layout != self._layout:  # as when learning starts, or the first episode brings a score
            self.report()
            if layout not in self._blanks:
                self._blanks[layout] = self._blank_state(signals)
            self._state, self._layout = _continuing(self._state, self._blanks[layout]), layout
        steps: tuple[Tree, ...] = tuple(map(np.uint32, reversed(divmod(step, 2**32))))
        return self._observe(self._state, signals, Counter(*steps))

    def _blank_state(self, signals: Mapping[str, Tree]) -> MonitorState:
        """Make a first state. Each array of zeros would be a kernel to compile, so NumPy makes those."""
        steps = len(signals["minibatch"].valid) if "minibatch" in signals else 0
        self._preset.gives_notice = bool(steps) and not self._coverage  # not before learning has begun
        start = jax.jit(lambda given: init_for_updates(self.monitor, given, 1).for_forced_drains(steps))
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), start.eval_shape(signals))
        return zeros.replace(carry=jax.device_get(jax.jit(lambda given: start(given).carry)(signals)))

    def _add_update(self, state: MonitorState, signals: Mapping[str, Tree], step: Counter) -> MonitorState:
        """Observe an update in the order in which data flows, without the gradient steps that are padding."""
        observe, rest = self.monitor.observe, dict(signals)
        state = observe(
            state, step=step, rollout=rest.pop("rollout"), activations=rest.pop("activations", None)
        )
        if (stacked := rest.pop("minibatch", None)) is not None:
            count = ((np.arange(len(stacked.valid)) + 1) * stacked.valid.any(axis=1)).max()
            state = jax.lax.fori_loop(
                0,
                count,
                lambda at, state: observe(state, minibatch=jax.tree.map(lambda x: x[at], stacked)),
                state,
            )
        return observe(state, **rest)


def _continuing(earlier: MonitorState | None, blank: MonitorState) -> MonitorState:
    """Give a state for other signals the open episodes, counters and baselines of the one before."""
    kept = dict(jax.tree.leaves_with_path(earlier.carry)) if earlier else {}
    carry = jax.tree.map_with_path(lambda path, leaf: kept.get(path, leaf), blank.carry)
    return jax.device_put(jax.tree.map(np.array, blank.replace(carry=carry)))


class _LoopClock(Callback):
    """Dates each report by when the loop ended its update, since the thread may get to it much later."""

    seconds = 0.0

    def on_report(self, record: Record, reporter: Host) -> None:
        if reporter.arrival:
            reporter.arrival = Arrival(record.step, self.seconds)
