"""Two Ray actors step Gymnasium's CartPole. One that takes over ten seconds for a step is replaced."""

import os

from rollscope import MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make

env = make("ray:CartPole-v1", workers=2, timeout=10)
config = PPOConfig(total_steps=int(os.environ.get("TOTAL_STEPS", 100_000)), num_envs=32)
result = Trainer(env, config, callbacks=[MetricsCallback()]).fit()
print("Workers up:", result.scalars["workers/up"])
print("Mean return:", result.scalars["episode/return/mean"])
