"""How much of a hidden layer is in use."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import jax
import jax.numpy as jnp
from threadpoolctl import ThreadpoolController

from rollscope.reducers.stacking import by_stack

DORMANT_BELOW = 0.025
SATURATED_BELOW = 0.001


def idle_shares(layers: Sequence[jax.Array]) -> jax.Array:
    """`[3, layer]`: the share of units that are dormant, that are saturated, and that are either.

    A dormant unit is nearly silent beside the others, and a saturated one nearly constant. A layer with a
    non-finite activation gives NaN.
    """

    def shares(stack: jax.Array) -> jax.Array:
        loudness = _batch_mean(abs(stack))
        variance = _batch_mean(jnp.square(stack - _batch_mean(stack)[:, None]))
        average = loudness.mean(axis=1, keepdims=True)
        dormant, saturated = loudness <= DORMANT_BELOW * average, variance < SATURATED_BELOW**2
        flags = jnp.stack([dormant, saturated, dormant | saturated], axis=1)
        return jnp.where(jnp.isfinite(average), flags.mean(axis=2, dtype=float), jnp.nan)

    return by_stack(shares, [layer.astype(float).reshape(-1, layer.shape[-1]) for layer in layers]).T


def _batch_mean(stack: jax.Array) -> jax.Array:
    """Over the middle axis, which XLA's CPU back end does several times faster as a product."""
    weights = jnp.full(stack.shape[:2], 1 / stack.shape[1], stack.dtype)
    return jnp.einsum("lb,lbu->lu", weights, stack, precision="highest")


def effective_rank(features: jax.Array) -> jax.Array:
    """exp(entropy of the singular values scaled to sum 1), of `[batch, units]` features."""
    finite = jnp.isfinite(features).all()
    singular = jnp.linalg.svd(jnp.where(finite, features, 0), compute_uv=False)
    shares = singular / singular.sum()
    rank = jnp.exp(-(shares * jnp.log(jnp.where(shares > 0, shares, 1))).sum())
    return jnp.where(finite, jnp.where(singular.sum() > 0, rank, 0), jnp.nan)


def single_threaded_lapack() -> AbstractContextManager[object]:
    """Keep the LAPACK that JAX borrows from SciPy to one thread. NumPy's own copy is left alone.

    After each SVD, OpenBLAS's threads would spin for tens of milliseconds on the cores that training needs.
    """
    if jax.default_backend() != "cpu":
        return nullcontext()
    import scipy.linalg  # noqa: F401  (loads the library)

    pools = ThreadpoolController().select(internal_api="openblas")
    paths = [
        pool["filepath"] for pool in pools.info() if "numpy" not in Path(pool["filepath"]).parent.as_posix()
    ]
    return pools.select(filepath=paths).limit(limits=1)
