"""The default network: an actor and a critic that share nothing."""

import math
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import DotGeneralT

from rollscope.core.errors import InputError
from rollscope.envs.spaces import ACTION_MASK, Box, Space
from rollscope.envs.types import Memory, Obs
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.distributions import Categorical, Distribution, Gaussian
from rollscope.ppo.heads import head_for

_MOST_CHANNELS_FIRST = 4
_WIDEST_WITHOUT_STRIDE = 10


def _flattened(obs: Obs) -> jax.Array:
    """Join a batch of observations into `[batch, features]`."""
    return jnp.concatenate([_floats(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(obs)], axis=1)


class Convolutions(nnx.Module):
    """Applies a stack of 3 × 3 convolutions to each image. Other leaves are only flattened."""

    def __init__(self, obs: Obs, channels: tuple[int, ...], activation: str, rngs: nnx.Rngs) -> None:
        images = [image for image in map(_as_image, jax.tree.leaves(obs)) if image is not None]
        if not images:
            shapes = ", ".join(str(leaf.shape[1:]) for leaf in jax.tree.leaves(obs))
            raise InputError(f"conv_channels needs an image, but the observations are shaped {shapes}.")
        self.activation = activation
        self.stacks = nnx.List([_stack(image.shape[1:], channels, rngs) for image in images])

    def __call__(self, obs: Obs) -> jax.Array:
        stacks, parts = iter(self.stacks), []
        for leaf in jax.tree.leaves(obs):
            if (image := _as_image(leaf)) is not None:
                for layer in next(stacks):
                    image = getattr(jax.nn, self.activation)(layer(image))
            parts.append(leaf if image is None else image)
        return _flattened(parts)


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


def _narrow_dot(inputs: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
    """Multiply by a kernel of few columns. On a CPU, its gradient is several times as fast by rows."""
    return jnp.einsum("...i,oi->...o", inputs, jax.lax.optimization_barrier(kernel.T))


class Tower(nnx.Module):
    """Applies any convolutions, the hidden layers, any memory cell, and a linear head."""

    def __init__(self, obs: Obs, outputs: int, head_gain: float, config: PPOConfig, rngs: nnx.Rngs) -> None:
        def linear(
            inputs: int, outputs: int, gain: float, dot: DotGeneralT = jax.lax.dot_general
        ) -> nnx.Linear:
            first_weights = nnx.initializers.orthogonal(gain)
            return nnx.Linear(inputs, outputs, kernel_init=first_weights, dot_general=dot, rngs=rngs)

        channels = config.conv_channels
        self.conv = Convolutions(obs, channels, config.activation, rngs) if channels else None
        sizes = (jax.eval_shape(self._features, obs).shape[1], *config.hidden_sizes)
        self.activation, self.width = config.activation, sizes[-1]
        self.hidden = nnx.List([linear(*pair, math.sqrt(2)) for pair in pairwise(sizes)])
        cells = {"gru": nnx.GRUCell, "lstm": nnx.OptimizedLSTMCell}
        self.cell = cells[config.recurrent](self.width, self.width, rngs=rngs) if config.recurrent else None
        self.head = linear(self.width, outputs, head_gain, _narrow_dot)

    def initial_memory(self, batch: int) -> Memory:
        zeros = jnp.zeros((batch, self.width), jnp.float32)
        return zeros if isinstance(self.cell, nnx.GRUCell) else (zeros, zeros)

    def _features(self, obs: Obs) -> jax.Array:
        return _flattened(obs) if self.conv is None else self.conv(obs)

    def __call__(self, obs: Obs, memory: Memory = None) -> tuple[jax.Array, Memory]:
        features = self._features(obs)
        for layer in self.hidden:
            features = getattr(jax.nn, self.activation)(layer(features))
        if self.cell is not None:
            memory, features = self.cell(memory, features)
        return self.head(features), memory


class ActorCritic(nnx.Module):
    def __init__(self, obs: Obs, space: Space, config: PPOConfig, rngs: nnx.Rngs) -> None:
        # Checkpoints and logged keys know a lone Box's spread as `log_std`, so it stays out of a head.
        self.actions = None if isinstance(space, Box) else head_for(space)
        if isinstance(space, Box):
            self.log_std = nnx.Param(jnp.zeros(space.shape, jnp.float32))
        outputs = self.log_std.size if self.actions is None else self.actions.width
        self.actor = Tower(obs, outputs, 0.01, config, rngs)
        self.critic = Tower(obs, 1, 1.0, config, rngs)

    def __call__(self, obs: Obs) -> tuple[Distribution, jax.Array]:
        return self._distribution(self.actor(obs)[0], obs), self.critic(obs)[0][:, 0]

    def _distribution(self, outputs: jax.Array, obs: Obs) -> Distribution:
        if self.actions is None:
            spread = jnp.exp(self.log_std[...]).mean()
            self.sow(nnx.Intermediate, "action_std", jnp.broadcast_to(spread, len(outputs)))
            self.sow(nnx.Intermediate, "action_mean_size", abs(outputs).mean(axis=-1))
            return Gaussian(outputs.reshape(len(outputs), *self.log_std.shape), self.log_std[...])
        distribution = self.actions(outputs, obs.get(ACTION_MASK) if isinstance(obs, dict) else None)
        if isinstance(distribution, Categorical):
            top = jax.nn.softmax(distribution.logits).max(axis=-1)
            self.sow(nnx.Intermediate, "top_action_probability", top)
        return distribution


class RecurrentActorCritic(ActorCritic):
    def initial_memory(self, batch: int) -> Memory:
        return self.actor.initial_memory(batch), self.critic.initial_memory(batch)

    def __call__(self, obs: Obs, memory: Memory) -> tuple[Distribution, jax.Array, Memory]:  # type: ignore[override]
        outputs, actor_memory = self.actor(obs, memory[0])
        value, critic_memory = self.critic(obs, memory[1])
        return self._distribution(outputs, obs), value[:, 0], (actor_memory, critic_memory)


def default_network(obs: Obs, space: Space, config: PPOConfig, rngs: nnx.Rngs) -> ActorCritic:
    return (RecurrentActorCritic if config.recurrent else ActorCritic)(obs, space, config, rngs)
