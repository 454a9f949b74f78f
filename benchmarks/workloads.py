"""The two training workloads. Both have 4 epochs, 4 minibatches, and a separate actor and critic."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from rollscope import ALL, MetricsCallback, PPOConfig
from rollscope.envs import Box, Env, Step, make

PERCENTILES = (0, 25, 50, 75, 100)


class Drift(Env):
    """A cheap continuous env: 48 observations, 12 actions, and some metrics."""

    action_space = Box(-np.ones(12), np.ones(12))
    max_steps = 200

    def __init__(self, metrics=4):
        self.metrics = metrics

    def reset(self, key):
        state = jax.random.uniform(key, (48,), minval=-1, maxval=1)
        return state, state

    def step(self, key, state, action):
        state = 0.95 * jnp.roll(state, 1) + 0.1 * jnp.tile(action, 4)
        metrics = {f"sensor_{index}": state[index % 48] * (1 + index) for index in range(self.metrics)}
        return Step(state, state, -jnp.square(state).mean(), abs(state[0]) > 0.9, metrics=metrics)


@dataclass(frozen=True)
class Workload:
    name: str
    env: Env
    config: PPOConfig

    def changed(self, name, env=None, **settings):
        return replace(self, name=name, env=env or self.env, config=self.config.model_copy(update=settings))


SMALL = Workload("small", make("cartpole"), PPOConfig(num_envs=256, rollout_length=32, hidden_sizes=(64, 64)))
MEDIUM = Workload("medium", Drift(), PPOConfig(num_envs=512, rollout_length=20, hidden_sizes=(256, 256)))


def everything(**options):
    return MetricsCallback(ALL, percentiles=PERCENTILES, **options)
