"""All parameters pooled, and the norm of the whole gradient."""

import logging

import jax.numpy as jnp

from rollscope.callbacks.part import Part
from rollscope.core.callback import Host, Signals
from rollscope.core.errors import warn_user
from rollscope.core.records import Record
from rollscope.reducers.stats import Pooled, Stats


class Weights(Part):
    needs = ("params",)
    is_only_shown = True

    def init(self, signals: Signals) -> None:
        if not signals.params:
            warn_user("The network has no parameters, so `weights` is not logged.")

    def measure(self, signals: Signals) -> dict[str, Stats]:
        arrays = [abs(array) if jnp.iscomplexobj(array) else array for array in signals.params.values()]
        return {"weights": Pooled(arrays)}

    def on_start(self, reporter: Host) -> None:
        self._earlier: tuple[object, ...] = ()
        self._has_warned = False

    def on_report(self, record: Record, reporter: Host) -> None:
        """Warn when two runs have the same weights, as replicas always do and seeds never."""
        if self._has_warned or "weights/std" not in record.scalars:
            return
        seen = (record.step, record.group, record.scalars["weights/std"], record.scalars.get("weights/mean"))
        if record.run and seen == self._earlier and record.scalars["weights/std"]:
            self._has_warned = True
            logging.getLogger("rollscope").warning(
                "Runs %d and %d are logged as seeds, but their weights are the same. If they are replicas "
                "of one run, name their axes in Monitor(axis_name=...).",
                record.run - 1,
                record.run,
            )
        self._earlier = seen


class GradNorm(Part):
    needs = ("gradients",)

    def measure(self, signals: Signals) -> dict[str, Stats]:
        return {"grad_norm": Stats(signals.gradients.global_norm(), mask=signals.gradients.fresh)}
