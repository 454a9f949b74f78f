"""nnx-ppo's `train_ppo` steers a point to the origin. Needs the `nnx-ppo` extra."""

import os
import time
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct
from nnx_ppo.algorithms.ppo import train_ppo
from nnx_ppo.networks.factories import make_mlp_actor_critic
from nnx_ppo.wrappers.episode_wrapper import EpisodeWrapper

from rollscope import ALL
from rollscope.integrations.nnx_ppo import watch
from rollscope.loggers import ConsoleLogger, TensorBoardLogger


class State(struct.PyTreeNode):
    obs: jax.Array
    reward: jax.Array
    done: jax.Array
    info: dict[str, Any]
    metrics: dict[str, Any]


class Point:
    def reset(self, rng: jax.Array) -> State:
        return self.at(jax.random.uniform(rng, (2,), minval=-1, maxval=1))

    def step(self, state: State, action: jax.Array) -> State:
        return self.at(state.obs + 0.1 * action)

    def at(self, position: jax.Array) -> State:
        distance = jnp.linalg.norm(position)
        return State(position, jnp.exp(-4 * distance), jnp.float32(0), {}, {"distance": distance})


networks = make_mlp_actor_critic(2, 2, [32], [32], nnx.Rngs(0))
loggers = [ConsoleLogger(), TensorBoardLogger(time.strftime("runs/nnx_ppo/%Y%m%d-%H%M%S"))]

train = watch(train_ppo, loggers, ALL)
train(EpisodeWrapper(Point(), 50), networks, total_steps=int(os.environ.get("TOTAL_STEPS", 500_000)))
