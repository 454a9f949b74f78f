"""Which goals are worth training on? An env that gives `task_id` gets a live per-task profile."""

import os

import jax
import jax.numpy as jnp

from rollscope import MetricsCallback, PPOConfig, Trainer
from rollscope.envs import Discrete, Env, Step
from rollscope.loggers import MemoryLogger, TensorBoardLogger

GOALS = jnp.array([1, 2, 4, 6, 8, 20])


class Corridor(Env):
    """Walk to the goal within ten steps. The last goal is out of reach."""

    action_space = Discrete(2)
    max_steps = 10

    def reset(self, key):
        task = jax.random.randint(key, (), 0, len(GOALS))
        return (task, 0), GOALS[task][None] / 10

    def step(self, key, state, action):
        task, position = state[0], state[1] + 2 * action - 1
        arrived = position == GOALS[task]
        obs = (GOALS[task] - position)[None] / 10
        return Step((task, position), obs, reward=arrived * 1.0, terminated=arrived, task_id=task)


memory = MemoryLogger()
config = PPOConfig(total_steps=int(os.environ.get("TOTAL_STEPS", 20_000)))
trainer = Trainer(Corridor(), config, loggers=[memory, TensorBoardLogger("runs/task_profile")])
trainer.add_callback(MetricsCallback(num_tasks=len(GOALS), pass_threshold=1, report_every=5))
trainer.fit()

table = [record.tables["tasks/per_task"] for record in memory.records if record.tables][-1]
for task, verdict, count, *_, pass_rate in table.rows:
    print(f"goal {GOALS[task]:>2}: {verdict:<13} {pass_rate:6.1%} of {count} episodes")
