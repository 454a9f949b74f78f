"""PPO on Gymnasium's CartPole, which is stepped in Python."""

import os

from rollscope import MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make

env = make("gymnasium:CartPole-v1")
config = PPOConfig(total_steps=int(os.environ.get("TOTAL_STEPS", 100_000)), num_envs=16)
result = Trainer(env, config, callbacks=[MetricsCallback()]).fit()
print("Mean return:", result.scalars["episode/return/mean"])
