"""From a batch of observations to `[batch, features]`."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from rollscope.core.errors import InputError
from rollscope.reducers.tree import Tree

_MOST_CHANNELS_FIRST = 4
_WIDEST_WITHOUT_STRIDE = 10


def flattened(obs: Tree) -> jax.Array:
    return jnp.concatenate([_floats(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(obs)], axis=1)


class Convolutions(nnx.Module):
    """A stack of 3 × 3 convolutions for each image. Other leaves are only flattened."""

    def __init__(self, obs: Tree, channels: tuple[int, ...], activation: str, rngs: nnx.Rngs) -> None:
        images = [image for image in map(_as_image, jax.tree.leaves(obs)) if image is not None]
        if not images:
            shapes = ", ".join(str(leaf.shape[1:]) for leaf in jax.tree.leaves(obs))
            raise InputError(f"conv_channels needs an image, but the observations are shaped {shapes}.")
        self.activation = activation
        self.stacks = nnx.List([_stack(image.shape[1:], channels, rngs) for image in images])

    def __call__(self, obs: Tree) -> jax.Array:
        stacks, parts = iter(self.stacks), []
        for leaf in jax.tree.leaves(obs):
            if (image := _as_image(leaf)) is not None:
                for layer in next(stacks):
                    image = getattr(jax.nn, self.activation)(layer(image))
            parts.append(leaf if image is None else image)
        return flattened(parts)


def _stack(shape: tuple[int, ...], channels: tuple[int, ...], rngs: nnx.Rngs) -> nnx.List:
    layers, side, inputs = [], min(shape[:2]), shape[2]
    for outputs in channels:
        stride = 2 if side > _WIDEST_WITHOUT_STRIDE else 1  # a board needs every cell
        first_weights = nnx.initializers.orthogonal(math.sqrt(2))
        layers.append(nnx.Conv(inputs, outputs, (3, 3), stride, kernel_init=first_weights, rngs=rngs))
        side, inputs = -(-side // stride), outputs
    return nnx.List(layers)


def _as_image(leaf: jax.Array) -> jax.Array | None:
    """Shape an image as `[batch, height, width, channels]`, or give None for what is no image."""
    if leaf.ndim == 3:
        leaf = leaf[..., None]
    elif leaf.ndim == 4 and leaf.shape[1] <= _MOST_CHANNELS_FIRST:
        leaf = jnp.moveaxis(leaf, 1, -1)
    return _floats(leaf) if leaf.ndim == 4 and min(leaf.shape[1:3]) > _MOST_CHANNELS_FIRST else None


def _floats(leaf: jax.Array) -> jax.Array:
    """Convert to floats. Bytes are taken for pixels."""
    return (leaf / 255 if leaf.dtype == jnp.uint8 else leaf).astype(jnp.float32)
