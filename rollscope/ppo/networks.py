"""The default network: an actor and a critic that share nothing."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from rollscope.envs.spaces import ACTION_MASK, Discrete, Space
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.distributions import Categorical, Gaussian
from rollscope.reducers.tree import Tree


def _flattened(obs: Tree) -> jax.Array:
    """All leaves of a batch of observations as one `[batch, features]` array. Bytes are taken for pixels."""
    leaves = [leaf / 255 if leaf.dtype == jnp.uint8 else leaf for leaf in jax.tree.leaves(obs)]
    return jnp.concatenate([leaf.reshape(len(leaf), -1).astype(jnp.float32) for leaf in leaves], axis=1)


class Tower(nnx.Module):
    """Hidden layers, perhaps a memory cell, and a linear head."""

    def __init__(
        self, inputs: int, outputs: int, head_gain: float, config: PPOConfig, rngs: nnx.Rngs
    ) -> None:
        def linear(inputs: int, outputs: int, gain: float) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, kernel_init=nnx.initializers.orthogonal(gain), rngs=rngs)

        sizes = (inputs, *config.hidden_sizes)
        self.activation, self.width = config.activation, sizes[-1]
        self.hidden = nnx.List([linear(*pair, math.sqrt(2)) for pair in zip(sizes, sizes[1:], strict=False)])  # noqa: RUF007
        cells = {"gru": nnx.GRUCell, "lstm": nnx.OptimizedLSTMCell}
        self.cell = cells[config.recurrent](self.width, self.width, rngs=rngs) if config.recurrent else None
        self.head = linear(self.width, outputs, head_gain)

    def initial_memory(self, batch: int) -> Tree:
        zeros = jnp.zeros((batch, self.width), jnp.float32)
        return zeros if isinstance(self.cell, nnx.GRUCell) else (zeros, zeros)

    def __call__(self, features: jax.Array, memory: Tree = None) -> tuple[jax.Array, Tree]:
        for layer in self.hidden:
            features = getattr(jax.nn, self.activation)(layer(features))
        if self.cell is not None:
            memory, features = self.cell(memory, features)
        return self.head(features), memory


class ActorCritic(nnx.Module):
    def __init__(self, obs: Tree, space: Space, config: PPOConfig, rngs: nnx.Rngs) -> None:
        inputs = _flattened(obs).shape[1]
        self.action_shape = None if isinstance(space, Discrete) else space.shape
        outputs = space.n if isinstance(space, Discrete) else math.prod(space.shape)
        self.actor = Tower(inputs, outputs, 0.01, config, rngs)
        self.critic = Tower(inputs, 1, 1.0, config, rngs)
        if self.action_shape is not None:
            self.log_std = nnx.Param(jnp.zeros(self.action_shape, jnp.float32))

    def __call__(self, obs: Tree) -> tuple[Categorical | Gaussian, jax.Array]:
        features = _flattened(obs)
        return self._distribution(self.actor(features)[0], obs), self.critic(features)[0][:, 0]

    def _distribution(self, outputs: jax.Array, obs: Tree) -> Categorical | Gaussian:
        if self.action_shape is None:
            if isinstance(obs, dict) and ACTION_MASK in obs:
                legal = obs[ACTION_MASK] > 0  # none is, on a step that does not count
                outputs = jnp.where(legal | ~legal.any(axis=-1, keepdims=True), outputs, -jnp.inf)
            self.sow(nnx.Intermediate, "top_action_probability", jax.nn.softmax(outputs).max(axis=-1))
            return Categorical(outputs)
        mean = outputs.reshape(len(outputs), *self.action_shape)
        spread = jnp.exp(self.log_std[...]).mean()
        self.sow(nnx.Intermediate, "action_std", jnp.broadcast_to(spread, len(outputs)))
        self.sow(nnx.Intermediate, "action_mean_size", abs(outputs).mean(axis=-1))
        return Gaussian(mean, self.log_std[...])


class RecurrentActorCritic(ActorCritic):
    def initial_memory(self, batch: int) -> Tree:
        return self.actor.initial_memory(batch), self.critic.initial_memory(batch)

    def __call__(self, obs: Tree, memory: Tree) -> tuple[Categorical | Gaussian, jax.Array, Tree]:  # type: ignore[override]
        features = _flattened(obs)
        outputs, actor_memory = self.actor(features, memory[0])
        value, critic_memory = self.critic(features, memory[1])
        return self._distribution(outputs, obs), value[:, 0], (actor_memory, critic_memory)


def default_network(obs: Tree, space: Space, config: PPOConfig, rngs: nnx.Rngs) -> ActorCritic:
    return (RecurrentActorCritic if config.recurrent else ActorCritic)(obs, space, config, rngs)
