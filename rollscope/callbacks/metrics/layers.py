"""Norms of each parameter array, and the state of each hidden layer's units."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from rollscope.callbacks.part import Part
from rollscope.core.callback import Host, Signals
from rollscope.reducers.norms import norms_of
from rollscope.reducers.reducer import Last
from rollscope.reducers.stats import Rows, Summary
from rollscope.reducers.units import effective_ranks, idle_shares

_MAX_RANK_ROWS = 1024


class PerLayer(Part):
    """Logs `layers/<path>/<statistic>` for the paths that it `covers`."""

    def __init__(self, covers: Callable[[str], bool]) -> None:
        self._covers = covers

    def wanted(self, paths: Iterable[str], *statistics: str) -> list[str]:
        """List the paths for which any of these statistics is logged."""
        covered = filter(self._covers, paths)
        return [path for path in covered if any(self.keeps(f"layers/{path}/{each}") for each in statistics)]

    def rows(
        self, statistic: str, paths: Sequence[str], values: jax.Array, mask: jax.Array | None = None
    ) -> dict[str, Rows]:
        """Keep the `[path, n]` values that are logged, or that the update ratio needs."""
        ratio = ["update_ratio"] * (statistic in ("weight_norm", "update_norm"))
        if not (wanted := self.wanted(paths, statistic, *ratio)):
            return {}
        if len(wanted) < len(paths):
            values = values[np.isin(paths, wanted)]
        return {f"_{statistic}": Rows(values, names=wanted, mask=mask)}

    def summarize(self, window: Mapping[str, Summary]) -> dict[str, float]:
        means = {key[1:].partition("/"): summary.mean for key, summary in window.items() if summary.count}
        values = {f"layers/{path}/{statistic}": mean for (statistic, _, path), mean in means.items()}
        for (statistic, slash, path), mean in means.items():
            if statistic == "update_norm" and (weight := means.get(("weight_norm", slash, path))):
                values[f"layers/{path}/update_ratio"] = mean / weight
        return values


class LayerNorms(PerLayer):
    needs = ("params",)
    uses = ("gradients",)

    def measure(self, signals: Signals) -> dict[str, Rows]:
        if gradients := signals.gradients:
            rows = self.rows("grad_norm", gradients.names, gradients.grad, gradients.fresh)
            if gradients.update is not None:
                rows |= self.rows("update_norm", gradients.names, gradients.update, gradients.fresh)
            return rows
        if not (paths := self.wanted(signals.params, "weight_norm", "update_ratio")):
            return {}
        return self.rows("weight_norm", paths, norms_of([signals.params[path] for path in paths])[:, None])


class IdleUnits(PerLayer):
    needs = ("activations",)

    def measure(self, signals: Signals) -> dict[str, Rows]:
        hidden = signals.activations.hidden
        if not (paths := self.wanted(hidden, "dormant_share", "saturated_share")):
            return {}
        dormant, saturated, _ = idle_shares([hidden[path] for path in paths])[:, :, None]
        return self.rows("dormant_share", paths, dormant) | self.rows("saturated_share", paths, saturated)


class _LatestFeatures(Last):
    """Keeps the latest activations, since singular values are too dear to take before a report."""

    def finish(self) -> Last:
        ranks = effective_ranks(list(self.value.values()))
        return Last(dict(zip(self.value, ranks, strict=True)), self.happened)


class EffectiveRank(PerLayer):
    needs = ("activations",)

    def measure(self, signals: Signals) -> dict[str, Last]:
        hidden, features = signals.activations.hidden, {}
        for path in self.wanted(signals.activations.last, "effective_rank"):
            rows = hidden[path].astype(float).reshape(-1, hidden[path].shape[-1])
            features[path] = rows[:: math.ceil(len(rows) / _MAX_RANK_ROWS)]
        return {"_ranks": _LatestFeatures(features)} if features else {}

    def summarize(self, window: Mapping[str, Mapping[str, float] | None]) -> dict[str, float]:  # type: ignore[override]
        ranks = window.get("_ranks") or {}
        return {f"layers/{path}/effective_rank": rank for path, rank in ranks.items() if math.isfinite(rank)}

    def on_start(self, reporter: Host) -> None:
        """Keep the LAPACK that JAX borrows from SciPy to one thread. NumPy's own copy is left alone.

        After each SVD, OpenBLAS's threads would spin for tens of milliseconds on training's cores.
        """
        self._limits = ExitStack()
        if jax.default_backend() == "cpu":
            import scipy.linalg  # noqa: F401  (loads the library)

            pools = ThreadpoolController().select(internal_api="openblas")
            paths = [pool["filepath"] for pool in pools.info()]
            borrowed = [path for path in paths if "numpy" not in Path(path).parent.as_posix()]
            self._limits.enter_context(pools.select(filepath=borrowed).limit(limits=1))

    def on_end(self, reporter: Host) -> None:
        self._limits.close()
