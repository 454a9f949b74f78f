"""One gradient step, and the means that both metrics and alarms take of it."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PyTree, ScalarLike, Shaped

from rollscope.core.errors import InputError
from rollscope.reducers.kernels import mean_of
from rollscope.reducers.norms import largest_size
from rollscope.reducers.tree import Mask, Tree, join, mask_for, named_arrays


class Minibatch(struct.PyTreeNode):
    """One gradient step. Give what the loop has.

    Attributes:
        losses: Loss terms by name; `actor`, `critic` and `regularization` are the usual ones.
        log_ratio: New minus old log-probability, for each sample.
        clip_range: PPO's epsilon.
        entropy: Of the policy: for each sample, or their mean.
        value: The critic's present prediction, for each sample.
        value_target: What the critic is trained towards, for each sample.
        valid: False for the samples that do not count. A single False skips the whole step, as before a
            replay buffer has filled.
        grads: Before any clipping.
        updates: What the optimiser adds to the parameters.
        learning_rate: The optimiser's present rate, or several by name.
        advantage: For each sample, as the loss used it.
        metrics: Any other arrays by name, such as Q-values and TD errors. `valid` masks their leading axes.
        log_prob: The present log-probability of each sample, from which the ratio can be replayed.
        old_value: The rollout's value of each sample, from which a clipped value loss can be replayed.
    """

    losses: PyTree[ScalarLike] = None
    log_ratio: PyTree[Float[Array, "*sample"]] = None
    clip_range: PyTree[ScalarLike] = None
    entropy: PyTree[Float[Array, "*sample"]] = None
    value: PyTree[Float[Array, "*sample"]] = None
    value_target: PyTree[Float[Array, "*sample"]] = None
    valid: PyTree[Shaped[Array, "*sample"]] = None
    grads: PyTree[Array] = None
    updates: PyTree[Array] = None
    learning_rate: PyTree[ScalarLike] = None
    advantage: PyTree[Float[Array, "*sample"]] = None
    metrics: PyTree[Array] = None
    log_prob: PyTree[Float[Array, "*sample"]] = None
    old_value: PyTree[Float[Array, "*sample"]] = None


def any_valid(minibatch: Minibatch) -> Mask:
    """Say for each leaf of `valid` whether any sample counts. That is the mask of a mean over samples."""
    return jax.tree.map(lambda part: jnp.asarray(part).astype(bool).any(), minibatch.valid)


def is_taken(minibatch: Minibatch) -> jax.Array | None:
    """Say whether the step counts at all, where `valid` is one flag for the whole of it."""
    is_flag = isinstance(minibatch.valid, jax.Array) and minibatch.valid.ndim == 0
    return minibatch.valid.astype(bool) if is_flag else None


def masked_mean(name: str, values: jax.Array, valid: Mask) -> jax.Array:
    """Average the samples that count. A single number is a mean already."""
    values = values.astype(float)
    if values.ndim == 0 or values.size == 0:
        return values.mean()
    return mean_of(values.ravel(), None if valid is None else mask_for(name, values.shape, valid).ravel())


def log_ratios(minibatch: Minibatch) -> dict[str, jax.Array]:
    return {name: leaf.astype(float) for name, leaf in named_arrays(minibatch.log_ratio).items()}


def approx_kl(minibatch: Minibatch) -> dict[str, jax.Array]:
    """Compute mean(expm1(l) - l), by its series near zero, where the subtraction would cancel."""

    def divergence(x: jax.Array) -> jax.Array:
        return jnp.where(abs(x) < 0.03, x * x * (1 / 2 + x * (1 / 6 + x / 24)), jnp.expm1(x) - x)

    return {
        name: masked_mean(name, divergence(x), minibatch.valid) for name, x in log_ratios(minibatch).items()
    }


def ratio_error(minibatch: Minibatch) -> jax.Array:
    """Find the largest abs(r - 1)."""
    errors = []
    for name, x in log_ratios(minibatch).items():
        counted = True if minibatch.valid is None else mask_for(name, x.shape, minibatch.valid)
        errors.append(largest_size(jnp.where(counted, jnp.expm1(x), 0).ravel()))
    return jnp.stack(errors).max()


def mean_entropy(minibatch: Minibatch) -> dict[str, jax.Array]:
    return {
        name: masked_mean(name, x, minibatch.valid) for name, x in named_arrays(minibatch.entropy).items()
    }


def values_and_targets(values: Tree, targets: Tree) -> dict[str, tuple[jax.Array, jax.Array]]:
    """Pair values with targets in one shape, so that `(4,)` and `(4, 1)` cannot broadcast to `(4, 4)`."""
    firsts, seconds = named_arrays(values), named_arrays(targets)
    shapes = [{name: leaf.squeeze().shape for name, leaf in tree.items()} for tree in (firsts, seconds)]
    if shapes[0] != shapes[1]:
        found = [{join("value", name): shape for name, shape in each.items()} for each in shapes]
        raise InputError(
            f"`value` and `value_target` must match in structure and shape: {found[0]}, {found[1]}."
        )
    return {
        name: (leaf.astype(float), seconds[name].astype(float).reshape(leaf.shape))
        for name, leaf in firsts.items()
    }
