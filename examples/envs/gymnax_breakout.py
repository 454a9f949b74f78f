"""PPO on MinAtar's Breakout, from gymnax."""

import os

from rollscope import MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make

env = make("gymnax:Breakout-MinAtar")
config = PPOConfig(total_steps=int(os.environ.get("TOTAL_STEPS", 500_000)), normalize_obs=False)
result = Trainer(env, config, callbacks=[MetricsCallback()]).fit()
print("Mean return:", result.scalars["episode/return/mean"])
