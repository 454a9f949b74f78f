"""Stable-Baselines3's PPO on CartPole. Needs the `sb3` extra. For SBX, import PPO from `sbx`."""

import os
import time

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from rollscope import ALL
from rollscope.integrations.sb3 import watch
from rollscope.loggers import ConsoleLogger, TensorBoardLogger

model = PPO("MlpPolicy", make_vec_env("CartPole-v1", n_envs=8), n_steps=128, seed=0)
loggers = [ConsoleLogger(), TensorBoardLogger(time.strftime("runs/sb3/%Y%m%d-%H%M%S"))]

learn = watch(model.learn, loggers, ALL)
learn(total_timesteps=int(os.environ.get("TOTAL_STEPS", 30_000)))
