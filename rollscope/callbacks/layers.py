"""Norms of each parameter array, and the state of each hidden layer's units."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rollscope.core.callback import Callback, Signals
from rollscope.core.reporter import Reporter
from rollscope.reducers.reducer import Last, Reducer
from rollscope.reducers.stacking import norms_of
from rollscope.reducers.units import effective_rank, idle_shares, single_threaded_lapack

_MAX_RANK_ROWS = 1024


class Means(Reducer):
    """The mean of the finite values of each of many names, held as one vector."""

    names: tuple[str, ...] = struct.field(pytree_node=False)
    total: jax.Array
    count: jax.Array

    @classmethod
    def of(cls, names: Sequence[str], values: jax.Array, mask: jax.Array | None = None) -> Self:
        """From `[name, observation]` values."""
        used = jnp.isfinite(values) if mask is None else jnp.isfinite(values) & mask
        return cls(tuple(names), jnp.where(used, values, 0).sum(axis=1), used.sum(axis=1, dtype=float))

    def merge(self, later: Self) -> Self:
        return jax.tree.map(jnp.add, self, later)

    def result(self) -> dict[str, float]:
        rows = zip(self.names, self.total.tolist(), self.count.tolist(), strict=True)
        return {name: total / count for name, total, count in rows if count}


class PerLayer(Callback):
    """Logs `layers/<path>/<statistic>` for the paths that are `wanted`."""

    def __init__(self, wanted: Callable[[str], bool]) -> None:
        self.wanted = wanted

    def summarize(self, window: Mapping[str, Any]) -> dict[str, float]:
        return {
            f"layers/{path}/{statistic.removeprefix('layers/*/')}": value
            for statistic, by_path in window.items()
            for path, value in (by_path or {}).items()
        }


class LayerNorms(PerLayer):
    needs = ("params",)
    uses = ("gradients",)

    def measure(self, signals: Signals) -> dict[str, Any]:
        if gradients := signals.gradients:
            rows = np.flatnonzero([self.wanted(name) for name in gradients.names])
            names = [gradients.names[row] for row in rows]
            return {
                f"layers/*/{kind}_norm": Means.of(names, norms[rows], gradients.fresh)
                for kind, norms in (("grad", gradients.grad), ("update", gradients.update))
                if norms is not None and names
            }
        names = [name for name in signals.params if self.wanted(name)]
        if not names:
            return {}
        return {
            "layers/*/weight_norm": Means.of(names, norms_of([signals.params[n] for n in names])[:, None])
        }

    def summarize(self, window: Mapping[str, Any]) -> dict[str, float]:
        weights, updates = (window.get(f"layers/*/{kind}_norm", {}) for kind in ("weight", "update"))
        ratios = {path: update / weights[path] for path, update in updates.items() if weights.get(path)}
        return super().summarize({**window, "update_ratio": ratios})


class EffectiveRanks(Last):
    """Keeps the latest features by layer, and takes their singular values only when a report is due."""

    def finish(self) -> Last:
        return Last({path: effective_rank(features) for path, features in self.value.items()}, self.happened)


class LayerActivity(PerLayer):
    needs = ("activations",)

    def on_start(self, reporter: Reporter) -> None:
        self._limits = ExitStack()
        self._limits.enter_context(single_threaded_lapack())

    def on_end(self, reporter: Reporter) -> None:
        self._limits.close()

    def measure(self, signals: Signals) -> dict[str, Any]:
        hidden = {path: value for path, value in signals.activations.hidden.items() if self.wanted(path)}
        if not hidden:
            return {}
        dormant, saturated, _ = idle_shares(list(hidden.values()))[:, :, None]
        features = {
            path: hidden[path].astype(float).reshape(-1, hidden[path].shape[-1])
            for path in signals.activations.last
            if path in hidden
        }
        thinned = {path: rows[:: -(-len(rows) // _MAX_RANK_ROWS)] for path, rows in features.items()}
        return {
            "layers/*/dormant_share": Means.of(list(hidden), dormant),
            "layers/*/saturated_share": Means.of(list(hidden), saturated),
            "layers/*/effective_rank": EffectiveRanks(thinned),
        }

    def summarize(self, window: Mapping[str, Any]) -> dict[str, float]:
        return {key: value for key, value in super().summarize(window).items() if np.isfinite(value)}
