"""brax's `ppo.train` balances an inverted pendulum. Needs the `brax` extra and jax below 0.10."""

import os
import time

from brax import envs
from brax.training.agents.ppo import train as ppo

from rollscope import ALL
from rollscope.integrations.brax import watch
from rollscope.loggers import ConsoleLogger, TensorBoardLogger

loggers = [ConsoleLogger(), TensorBoardLogger(time.strftime("runs/brax/%Y%m%d-%H%M%S"))]

train = watch(ppo.train, loggers, ALL)
make_policy, params, metrics = train(
    envs.get_environment("inverted_pendulum", backend="spring"),
    num_timesteps=int(os.environ.get("TOTAL_STEPS", 200_000)),
    episode_length=200,
    num_envs=128,
    num_minibatches=4,
    learning_rate=1e-3,
    normalize_observations=True,
    num_evals=5,
    num_eval_envs=16,
)
