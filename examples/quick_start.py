"""Train PPO on CartPole with every metric on. Then: tensorboard --logdir runs/quick_start"""

import os

from rollscope import ALL, MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make
from rollscope.loggers import ConsoleLogger, TensorBoardLogger, WandbLogger

config = PPOConfig(total_steps=int(os.environ.get("TOTAL_STEPS", 300_000)))
loggers = [TensorBoardLogger("runs/quick_start"), WandbLogger(project="ppo"), ConsoleLogger()]

trainer = Trainer(make("cartpole"), config, loggers=loggers)
trainer.add_callback(MetricsCallback(level=ALL, percentiles=(0, 25, 50, 75, 100), report_every="auto"))
result = trainer.fit()

print(f"Mean return after {result.step:,} steps: {result.scalars['episode/return/mean']:.0f}")
