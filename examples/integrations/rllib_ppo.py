"""RLlib's PPO on CartPole. Needs the `rllib` extra and PyTorch."""

import os
import time
from unittest.mock import patch

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # loopback only

import ray
from ray.rllib.algorithms.ppo import PPOConfig

from rollscope import ALL
from rollscope.integrations.rllib import watch
from rollscope.loggers import ConsoleLogger, TensorBoardLogger

# Even when it is off, the dashboard's process asks the cloud metadata addresses where it runs.
with patch("ray._private.node.Node.start_api_server"):
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1")

config = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=0)
    .training(train_batch_size_per_learner=1000, num_epochs=4, lr=1e-3)
)
loggers = [ConsoleLogger(), TensorBoardLogger(time.strftime("runs/rllib/%Y%m%d-%H%M%S"))]

with watch(config, loggers, ALL) as algorithm:
    for _ in range(0, int(os.environ.get("TOTAL_STEPS", 20_000)), 1000):
        algorithm.train()
