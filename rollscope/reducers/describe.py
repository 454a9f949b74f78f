"""Statistics of a tree in one call."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.reducers.moments import Moments
from rollscope.reducers.percentiles import checked_percentiles, percentile_name, percentiles_of
from rollscope.reducers.sample import Sample
from rollscope.reducers.stats import Stats
from rollscope.reducers.tree import join, named_arrays
from rollscope.reducers.window import columns_of, grouped, stacked


def describe(tree: Any, *, percentiles: Iterable[float] = (), mask: Any = None) -> dict[str, jax.Array]:
    """Mean, standard deviation and exact percentiles of each leaf's finite, unmasked values.

    A boolean leaf gives the share that is true. A leaf with no such values gives only `nonfinite`, except
    under `jit` or `vmap`, where keys cannot depend on data and its statistics are NaN.

    Args:
        tree: Nested mappings, sequences, dataclasses or any pytree of arrays.
        percentiles: From 0 to 100.
        mask: True where a value counts. It lines up with each leaf's leading axes.

    >>> stats = describe({"x": jnp.array([1.0, 2.0, jnp.nan])}, percentiles=[50])
    >>> {key: value.item() for key, value in stats.items()}
    {'x/mean': 1.5, 'x/nonfinite': 1, 'x/p50': 1.5, 'x/std': 0.5}
    """
    masks = None if mask is None else named_arrays(mask)
    stats = _describe(named_arrays(tree), masks, checked_percentiles(percentiles))
    if any(isinstance(value, jax.core.Tracer) for value in stats.values()):
        return stats
    return {key: stats[key] for key, value in jax.device_get(stats).items() if not np.isnan(value)}


@partial(jax.jit, static_argnums=2)
def _describe(
    arrays: dict[str, jax.Array], mask: Any, percentiles: tuple[float, ...]
) -> dict[str, jax.Array]:
    columns = columns_of(Stats(arrays, mask=mask), "", "", percentiles, histogram=False)
    stats = {}
    for group in grouped(columns):
        rows, row_mask = stacked(group, columns)
        moments = Moments.of(rows, row_mask)
        found = {0.0: moments.min, 100.0: moments.max}
        if inner := group[0].inner_percentiles:
            found.update(zip(inner, percentiles_of([Sample.of(rows, row_mask)], inner).T, strict=True))
        fields = {"mean": moments.mean, "std": moments.std}
        fields.update({percentile_name(level): found[level] for level in percentiles})
        fields = {name: jnp.where(moments.count.low > 0, values, jnp.nan) for name, values in fields.items()}
        for row, series in enumerate(group):
            if series.only:
                stats[series.name or "mean"] = fields["mean"][row]
            else:
                stats.update({join(series.name, name): values[row] for name, values in fields.items()})
                stats[join(series.name, "nonfinite")] = moments.nonfinite.low[row].astype(jnp.int32)
    return stats
