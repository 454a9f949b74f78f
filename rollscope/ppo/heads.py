"""Turn the actor's outputs into a distribution over an action space."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from rollscope.core.errors import InputError
from rollscope.envs.spaces import ACTION_MASK, Discrete, MultiDiscrete, Space
from rollscope.ppo.distributions import Categorical, Gaussian, Joint, MultiCategorical
from rollscope.reducers.tree import Mask


class _Choice(nnx.Module):
    def __init__(self, space: Discrete) -> None:
        self.width = space.n

    def __call__(self, outputs: jax.Array, legal: jax.Array | None) -> Categorical:
        return Categorical(_masked(outputs, legal))


class _Choices(nnx.Module):
    def __init__(self, space: MultiDiscrete) -> None:
        self.shape, self.sizes = np.shape(space.sizes), tuple(np.ravel(space.sizes).tolist())
        self.width = sum(self.sizes)

    def __call__(self, outputs: jax.Array, legal: jax.Array | None) -> MultiCategorical:
        sizes, places = np.array(self.sizes)[:, None], np.arange(max(self.sizes))
        columns = np.minimum(np.cumsum(sizes)[:, None] - sizes + places, self.width - 1)
        exists = places < sizes
        if legal is not None:
            if legal.shape[1:] != (self.width,):
                raise InputError(
                    f"`{ACTION_MASK}` must hold all {self.width} flags in a row, choice by choice."
                )
            exists = exists & (legal[:, columns] > 0)
        logits = jnp.where(places < sizes, _masked(outputs[:, columns], exists), -jnp.inf)
        return MultiCategorical(logits.reshape(len(outputs), *self.shape, -1))


class _Floats(nnx.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.width, self.log_std = math.prod(shape), nnx.Param(jnp.zeros(shape, jnp.float32))

    def __call__(self, outputs: jax.Array, legal: jax.Array | None) -> Gaussian:
        return Gaussian(outputs.reshape(len(outputs), *self.log_std.shape), self.log_std[...])


class _Named(nnx.Module):
    def __init__(self, spaces: dict[str, Space]) -> None:
        self.names = tuple(sorted(spaces))
        self.parts = nnx.List([head_for(spaces[name]) for name in self.names])
        self.width: int = sum(part.width for part in self.parts)

    def __call__(self, outputs: jax.Array, legal: dict[str, Mask] | None) -> Joint:
        if not isinstance(legal, dict | None):
            raise InputError(f"For a dict of actions, `{ACTION_MASK}` must be a dict with some of its keys.")
        shares = jnp.split(outputs, np.cumsum([part.width for part in self.parts])[:-1], axis=1)
        each = zip(self.names, self.parts, shares, strict=True)
        return Joint({name: part(share, (legal or {}).get(name)) for name, part, share in each})


def head_for(space: Space) -> _Choice | _Choices | _Floats | _Named:
    """Make a module that takes `[batch, width]` outputs, and any flags of the legal actions."""
    if isinstance(space, dict):
        return _Named(space)
    if isinstance(space, Discrete):
        return _Choice(space)
    return _Choices(space) if isinstance(space, MultiDiscrete) else _Floats(space.shape)


def _masked(logits: jax.Array, legal: jax.Array | np.ndarray | None) -> jax.Array:
    if legal is None:
        return logits
    legal = legal > 0  # none is, on a step that does not count
    return jnp.where(legal | ~legal.any(axis=-1, keepdims=True), logits, -jnp.inf)
