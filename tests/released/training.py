"""A training run written against the first release. It must never be edited to suit a later one.

`python training.py FOLDER` stores the first half of the run with its checkpoint, the records of the second
half, and a profile.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from rollscope import ALL, Callback, MetricsCallback, PPOConfig, Stats, Trainer
from rollscope.callbacks import CheckpointCallback, EarlyStoppingCallback, HealthConfig
from rollscope.datasets import ProfileConfig, profile_rewards
from rollscope.envs.pendulum import Pendulum
from rollscope.loggers import JsonlLogger

HALF, STEPS_PER_UPDATE = 3, 4 * 75
ROLLOUTS = Path(__file__).parents[2] / "examples/data/rollouts.jsonl"


class PendulumWithTasks(Pendulum):
    def step(self, key, state, action):
        step = super().step(key, state, action)
        return step.replace(task_id=(step.obs[0] > 0).astype(int))


class Effort(Callback):
    needs = ("rollout.action",)

    def init(self, signals):
        return {"spent": 0.0}

    def observe(self, carry, signals):
        spent = carry["spent"] + abs(signals.rollout.action).sum()
        return {"spent": spent}, {"effort": Stats(spent, only="max")}


def fit(folder, updates, resume=None):
    """Episodes take 200 steps, so they are open after each half. `kl_spike` fires at once and stays on."""
    config = PPOConfig(
        total_steps=updates * STEPS_PER_UPDATE,
        num_envs=4,
        rollout_length=75,
        num_epochs=2,
        num_minibatches=2,
        hidden_sizes=(4,),
        learning_rate_schedule="constant",
        seeds=2,
    )
    health = HealthConfig(max_kl=1e-12, max_idle_share=0.001, min_grad_norm=1e9, patience=5)
    callbacks = [
        MetricsCallback(ALL, percentiles=(50,), episode_window=6, num_tasks=2, health=health),
        Effort(),
        EarlyStoppingCallback("effort", patience=5, mode="min"),
        CheckpointCallback(folder / "checkpoints"),
    ]
    loggers = [JsonlLogger(folder / "metrics.jsonl")]
    return Trainer(PendulumWithTasks(), config, loggers=loggers, callbacks=callbacks).fit(resume=resume)


def profile():
    return profile_rewards(ROLLOUTS, config=ProfileConfig(k=(1, 4)), workers=1)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    fit(folder, HALF)
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "run"))
        fit(copy, 2 * HALF, resume=copy / "checkpoints")
        shutil.copy(copy / "metrics.jsonl", folder / "resumed.jsonl")
    profile().write(folder / "profile.jsonl")
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("")  # orbax notes the absolute path there
