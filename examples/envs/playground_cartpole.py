"""PPO on MuJoCo Playground's cart-pole, which needs no robot assets."""

import os

from rollscope import MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make

env = make("playground:CartpoleBalance", episode_length=200, action_repeat=2)
config = PPOConfig(total_steps=int(os.environ.get("TOTAL_STEPS", 200_000)))
result = Trainer(env, config, callbacks=[MetricsCallback()]).fit()
print("Mean return:", result.scalars["episode/return/mean"])
