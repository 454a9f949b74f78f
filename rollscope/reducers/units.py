"""How much of a hidden layer is in use."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from rollscope.reducers.columns import grouped
from rollscope.reducers.kernels import LARGE, reduce_together, stacked

DORMANT_BELOW = 0.025
SATURATED_BELOW = 0.001
MASK_BELOW = -1e7
"""A value below this, such as -1e9 or -inf, is taken for the mask of a forbidden action."""


@jax.jit
def idle_shares(layers: Sequence[Float[Array, "*batch unit"]]) -> Float[Array, "3 layer"]:
    """Give the shares of the units that are dormant, that are saturated, and that are either.

    A dormant unit is nearly silent beside the others, and a saturated one nearly constant. One that holds
    an action mask is neither. A layer with any other non-finite activation gives NaN.
    """

    def shares(stack: jax.Array) -> jax.Array:
        by_unit = stack.swapaxes(1, 2)
        values = jnp.where(by_unit < MASK_BELOW, 0, by_unit)
        offsets = values - values[..., :1]  # so that a large constant does not drown a small variance
        terms = [(by_unit < MASK_BELOW).astype(stack.dtype), abs(values), offsets, offsets**2]
        masks, loudness, mean, square = (
            each / stack.shape[1] for each in reduce_together(["sum"] * 4, terms)
        )
        average = reduce_together(["sum"] * 2, [loudness, masks])[0] / stack.shape[2]
        dormant = (loudness <= DORMANT_BELOW * average[:, None]) & (masks == 0)
        saturated = (square - mean**2 < SATURATED_BELOW**2) & (masks == 0)
        flags = [each.astype(stack.dtype) for each in (dormant, saturated, dormant | saturated)]
        counts = stacked(reduce_together(["sum"] * 3, flags))
        return jnp.where(jnp.isfinite(average), counts / stack.shape[2], jnp.nan).T

    return _by_stack(shares, layers).T


def effective_ranks(layers: Sequence[Float[Array, "*batch unit"]]) -> Float[Array, " layer"]:
    """Compute exp(entropy of the singular values scaled to sum 1) for each layer."""

    @sequential_vmap  # two batched LAPACK calls at once can deadlock XLA's CPU threads
    def rank(features: jax.Array) -> jax.Array:
        finite = jnp.isfinite(features).all()
        singular = jnp.linalg.svd(jnp.where(finite, features, 0), compute_uv=False)
        entropy = jax.scipy.special.entr(singular / singular.sum()).sum()
        return jnp.where(finite, jnp.where(singular.sum() > 0, jnp.exp(entropy), 0), jnp.nan)

    return _by_stack(jax.vmap(rank), layers)


def _by_stack(reduce: Callable[[jax.Array], jax.Array], layers: Sequence[jax.Array]) -> jax.Array:
    """Apply a `reduce` of `[layer, batch, units]` to all layers. Small ones of one shape share a call."""
    flat = [layer.astype(float).reshape(-1, layer.shape[-1]) for layer in layers]
    groups = grouped(range(len(flat)), lambda at: flat[at].shape if flat[at].size <= LARGE else at)
    rows = [reduce(jnp.stack([flat[at] for at in group])) for group in groups]
    return rows[0] if len(rows) == 1 else jnp.concatenate(rows)[np.argsort(np.concatenate(groups))]
