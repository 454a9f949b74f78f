"""The default network: an actor and a critic that share nothing."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from rollscope.envs.spaces import ACTION_MASK, Box, Space
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.distributions import Categorical, Gaussian
from rollscope.ppo.features import Convolutions, flattened
from rollscope.ppo.heads import head_for
from rollscope.reducers.tree import Tree


def _narrow_dot(inputs: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
    """Multiply by a kernel of few columns. On a CPU, its gradient is several times as fast by rows."""
    return jnp.einsum("...i,oi->...o", inputs, jax.lax.optimization_barrier(kernel.T))


class Tower(nnx.Module):
    """Perhaps convolutions, then hidden layers, perhaps a memory cell, and a linear head."""

    def __init__(self, obs: Tree, outputs: int, head_gain: float, config: PPOConfig, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int, gain: float, **options: Any) -> nnx.Linear:
            initializer = nnx.initializers.orthogonal(gain)
            return nnx.Linear(inputs, outputs, kernel_init=initializer, rngs=rngs, **options)

        channels = config.conv_channels
        self.conv = Convolutions(obs, channels, config.activation, rngs) if channels else None
        sizes = (jax.eval_shape(self._features, obs).shape[1], *config.hidden_sizes)
        self.activation, self.width = config.activation, sizes[-1]
        self.hidden = nnx.List([linear(*pair, math.sqrt(2)) for pair in zip(sizes, sizes[1:], strict=False)])  # noqa: RUF007
        cells = {"gru": nnx.GRUCell, "lstm": nnx.OptimizedLSTMCell}
        self.cell = cells[config.recurrent](self.width, self.width, rngs=rngs) if config.recurrent else None
        self.head = linear(self.width, outputs, head_gain, dot_general=_narrow_dot)

    def initial_memory(self, batch: int) -> Tree:
        zeros = jnp.zeros((batch, self.width), jnp.float32)
        return zeros if isinstance(self.cell, nnx.GRUCell) else (zeros, zeros)

    def _features(self, obs: Tree) -> jax.Array:
        return flattened(obs) if self.conv is None else self.conv(obs)

    def __call__(self, obs: Tree, memory: Tree = None) -> tuple[jax.Array, Tree]:
        features = self._features(obs)
        for layer in self.hidden:
            features = getattr(jax.nn, self.activation)(layer(features))
        if self.cell is not None:
            memory, features = self.cell(memory, features)
        return self.head(features), memory


class ActorCritic(nnx.Module):
    def __init__(self, obs: Tree, space: Space, config: PPOConfig, rngs: nnx.Rngs) -> None:
        # Checkpoints and logged keys know a lone Box's spread as `log_std`, so it stays out of a head.
        self.actions = None if isinstance(space, Box) else head_for(space)
        if isinstance(space, Box):
            self.log_std = nnx.Param(jnp.zeros(space.shape, jnp.float32))
        outputs = self.log_std.size if self.actions is None else self.actions.width
        self.actor = Tower(obs, outputs, 0.01, config, rngs)
        self.critic = Tower(obs, 1, 1.0, config, rngs)

    def __call__(self, obs: Tree) -> tuple[Any, jax.Array]:
        return self._distribution(self.actor(obs)[0], obs), self.critic(obs)[0][:, 0]

    def _distribution(self, outputs: jax.Array, obs: Tree) -> Any:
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
    def initial_memory(self, batch: int) -> Tree:
        return self.actor.initial_memory(batch), self.critic.initial_memory(batch)

    def __call__(self, obs: Tree, memory: Tree) -> tuple[Any, jax.Array, Tree]:  # type: ignore[override]
        outputs, actor_memory = self.actor(obs, memory[0])
        value, critic_memory = self.critic(obs, memory[1])
        return self._distribution(outputs, obs), value[:, 0], (actor_memory, critic_memory)


def default_network(obs: Tree, space: Space, config: PPOConfig, rngs: nnx.Rngs) -> ActorCritic:
    return (RecurrentActorCritic if config.recurrent else ActorCritic)(obs, space, config, rngs)
