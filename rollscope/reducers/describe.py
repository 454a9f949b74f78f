"""Statistics of a tree in one call."""

from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.reducers.columns import columns_of
from rollscope.reducers.moments import Moments
from rollscope.reducers.percentiles import checked_percentiles, percentile_name
from rollscope.reducers.statistics import Statistics
from rollscope.reducers.stats import Series, Stats
from rollscope.reducers.tree import Mask, Tree, join, named_arrays


def describe(tree: Tree, *, percentiles: Iterable[float] = (), mask: Mask = None) -> dict[str, jax.Array]:
    """Compute the mean, standard deviation and exact percentiles of each leaf's finite, unmasked values.

    A boolean leaf gives the share that is true. A leaf with no such values gives only `nonfinite`, except
    under `jit` or `vmap`, where keys cannot depend on data and its statistics are NaN.

    Args:
        tree: Nested mappings, sequences, dataclasses or any pytree of arrays.
        percentiles: From 0 to 100.
        mask: True where a value counts. It lines up with each leaf's leading axes.

    Returns:
        A scalar array for each key.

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
    arrays: dict[str, jax.Array], mask: Mask, percentiles: tuple[float, ...]
) -> dict[str, jax.Array]:
    columns = list(columns_of(Stats(arrays, mask=mask), Series("", percentiles=percentiles)))
    if not columns:
        return {}
    digest, stats = Statistics.of(columns).finish(), {}
    moments = Moments.from_table(digest.moments)
    for row, series in enumerate(digest.series):
        found = {0.0: moments.min[row], 100.0: moments.max[row]}
        if series.inner_percentiles and digest.percentiles is not None:
            found.update(zip(digest.levels, digest.percentiles[digest.ranked.index(series)], strict=True))
        fields = {"mean": moments.mean[row], "std": moments.std[row]}
        fields.update({percentile_name(level): found[level] for level in series.percentiles})
        fields = {
            name: jnp.where(moments.count.low[row] > 0, value, jnp.nan) for name, value in fields.items()
        }
        if series.only:
            stats[series.name or "mean"] = fields["mean"]
        else:
            stats.update({join(series.name, name): value for name, value in fields.items()})
            stats[join(series.name, "nonfinite")] = moments.nonfinite.low[row].astype(jnp.int32)
    return stats
