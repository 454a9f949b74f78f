"""PPO on brax's inverted pendulum."""

import os

from rollscope import MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make

env = make("brax:inverted_pendulum", backend="positional", episode_length=200)
config = PPOConfig(total_steps=int(os.environ.get("TOTAL_STEPS", 200_000)))
result = Trainer(env, config, callbacks=[MetricsCallback()]).fit()
print("Mean return:", result.scalars["episode/return/mean"])
