"""Three agents that share a policy learn to cover three landmarks, in JaxMARL."""

import os

from rollscope import MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make

env = make("jaxmarl:MPE_simple_spread_v3")
config = PPOConfig(total_steps=int(os.environ.get("TOTAL_STEPS", 1_000_000)), learning_rate=0.003, gamma=0.9)
result = Trainer(env, config, callbacks=[MetricsCallback()]).fit()
for agent in env.agents:
    print(f"Mean return of {agent}:", result.scalars[f"episode/return/{agent}/mean"])
