"""The callback protocol."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from rollscope.core.host.pace import Interval
from rollscope.core.records import Record

if TYPE_CHECKING:  # importing JAX takes a second
    import jax

    from rollscope.core.host.delivery import Delivery
    from rollscope.core.host.stopwatch import Arrival, Stopwatch
    from rollscope.core.signals import Minibatch, Rollout
    from rollscope.core.signals.activations import Activations
    from rollscope.core.signals.clock import Clock
    from rollscope.core.signals.parameters import Gradients
    from rollscope.reducers.tree import Tree

PLACES = ("rollout", "activations", "minibatch", "gradients", "params")
"""The signals that rollscope knows, in the order in which data flows. A loop may add its own."""


class Host(Protocol):
    """What a callback may use of the `Reporter`."""

    run_id: str
    step: int
    stop_reason: str | None
    arrival: "Arrival | None"
    delivery: "Delivery"
    stopwatch: "Stopwatch"

    @property
    def logging_seconds(self) -> float: ...

    def log(
        self, values: Mapping[str, object] | Sequence[Mapping[str, object]], step: int | None = None
    ) -> None: ...

    def stop(self, reason: str) -> None: ...

    def flush(self) -> None: ...

    def paused(self) -> AbstractContextManager[None]: ...

    def settings_of(self, run: int) -> Mapping[str, object]: ...


@dataclass(frozen=True)
class Signals:
    """What is being observed, as attributes: `signals.rollout`, `signals.params` and so on.

    `init` sees every signal and `observe` one at a time. Those that are absent are None.
    """

    clock: "Clock"
    given: Mapping[str, "Tree"]

    if TYPE_CHECKING:
        rollout: Rollout = field(init=False)
        activations: Activations = field(init=False)
        minibatch: Minibatch = field(init=False)
        gradients: Gradients = field(init=False)
        params: Mapping[str, jax.Array] = field(init=False)

    def __getattr__(self, name: str) -> "Tree":
        if name.startswith("__"):
            raise AttributeError(name)
        return self.given.get(name)

    def has(self, path: str) -> bool:
        """Say whether a path such as `rollout.obs` leads to something."""
        place, *names = path.split(".")
        value = self.given.get(place)
        for name in names:
            value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
        return value is not None


class Callback:
    """Computes something inside jit, reacts on the host, or both. Override only what you need.

    >>> class Saturation(Callback):
    ...     needs = ("rollout.action",)
    ...
    ...     def measure(self, signals):
    ...         return {"action/saturated": abs(signals.rollout.action) > 0.99}

    Attributes:
        needs: Paths of the signals that must be present. The traced half runs when one of them is observed.
        uses: More signals for which it runs, if the loop has them.
        percentiles: For each array that it measures.
        histograms: Whether each such array also gives a histogram.
        latest_only: Whether a report shows only the latest observation of those arrays, which costs less.
    """

    needs: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    percentiles: tuple[float, ...] = ()
    histograms: bool = False
    latest_only: bool = False

    # The traced half: pure, and it returns only the callback's own state.

    def init(self, signals: Signals) -> "Tree":
        """Make the carry, a pytree that outlives reports and is checkpointed. Only shapes are real here."""
        return None

    def observe(self, carry: "Tree", signals: Signals) -> tuple["Tree", Mapping[str, "Tree"]]:
        """Give the new carry, and what to add to the window."""
        return carry, self.measure(signals)

    def measure(self, signals: Signals) -> Mapping[str, "Tree"]:
        """Give arrays or `Stats` by key, with no carry. A key that starts with `_` is not logged."""
        return {}

    # The host half.

    def summarize(self, window: Mapping[str, Any]) -> Mapping[str, object]:
        """Derive named values from one report's window, in which each measured array is a summary.

        A summary has `count`, `nonfinite`, `mean`, `std`, `min`, `max`, `sum` and `percentiles`.
        """
        return window

    def on_start(self, reporter: Host) -> None:
        """Act before the first report."""

    def on_report(self, record: Record, reporter: Host) -> None:
        """Read `record`, add to it or call `reporter.stop`, before the loggers get it."""

    def on_end(self, reporter: Host) -> None:
        """Act after the last report, even when the loop raised."""

    def state_dict(self) -> dict[str, Any]:
        """Give what the host half must remember across a resume, as JSON values."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave."""


class RunFollower(Callback):
    """A callback whose host half remembers each seed or swept run from one report to the next."""

    def summarize_run(self, window: Mapping[str, Any], run: int) -> Mapping[str, object]:
        """Stand in for `summarize`, with the run's index."""
        raise NotImplementedError


class Preset(Callback):
    """A callback that stands for several others.

    Attributes:
        report_every: How many calls of `drain` make one report, or `"auto"`.
    """

    parts: Sequence[Callback] = ()
    report_every: Interval = 1

    def select(self, signals: Signals) -> Sequence[Callback]:
        """Choose the parts that can run on the loop's signals."""
        return self.parts

    def keeps(self, key: str) -> bool:
        """Say whether a key of one of the parts is logged."""
        return True
