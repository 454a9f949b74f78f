"""Small builders that many tests share."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

from rollscope import MetricsCallback, Monitor, PPOConfig, Rollout, Trainer
from rollscope.envs import make
from rollscope.loggers import MemoryLogger

ROOT = Path(__file__).parent.parent


def one_env(reward, ends=(), truncations=None, **fields):
    """A rollout of one env, from lists over time. Ends are given as indices."""
    time = np.arange(len(reward))[:, None]
    columns = {name: _column(values) for name, values in fields.items()}
    truncated = None if truncations is None else np.isin(time, truncations)
    return Rollout(np.float32(reward)[:, None], np.isin(time, ends), truncated, **columns)


def _column(values):
    if isinstance(values, dict):
        return {name: _column(each) for name, each in values.items()}
    return np.asarray(values)[:, None]


def reports(callback, *observations, monitor=None):
    """One record for each observation: a rollout, a dict of signals, or a list of those."""
    monitor = monitor or Monitor([MetricsCallback(callback) if isinstance(callback, str) else callback])
    groups = [
        [
            each if isinstance(each, dict) else {"rollout": each}
            for each in (one if isinstance(one, list) else [one])
        ]
        for one in observations
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not logged")
        state = monitor.init(**{name: value for signals in groups[0] for name, value in signals.items()})
    records = []
    for group in groups:
        for signals in group:
            state = monitor.observe(state, **signals)
        state, packet = monitor.drain(state)
        records += monitor.decode(packet)
    return records


def scalars(callback, observation):
    return reports(callback, observation)[0].scalars


def tiny_config(updates=3, **settings):
    settings = {"num_envs": 8, "rollout_length": 16, "hidden_sizes": (8,), "num_epochs": 2, **settings}
    steps = updates * settings["num_envs"] * settings["rollout_length"]
    return PPOConfig(**{"total_steps": steps, "num_minibatches": 2, **settings})


def train(*callbacks, env="cartpole", config=None, resume=None, **options):
    """The result and the records of a tiny run."""
    memory = MemoryLogger()
    env = make(env) if isinstance(env, str) else env
    trainer = Trainer(env, config or tiny_config(), loggers=[memory], callbacks=callbacks, **options)
    return trainer.fit(resume=resume), memory.records


def curves(records):
    """`{(key, step): value}` of all that does not depend on the clock."""
    return {
        (key, record.step): value
        for record in records
        for key, value in record.scalars.items()
        if not key.startswith("throughput/")
    }


def python(*arguments, cwd=None, **variables):
    """Start Python with the tests on its path, and its output piped."""
    # With WANDB_SERVICE, the child would share this process's wandb helper, as no separate run does.
    inherited = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**inherited, "PYTHONPATH": str(ROOT), **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process, status=0, timeout=600):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output
