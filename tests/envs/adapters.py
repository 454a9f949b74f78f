"""What the tests of all adapters do alike."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import pytest

from rollscope import MetricsCallback, PPOConfig, Trainer
from rollscope.callbacks import CheckpointCallback, EvalCallback, VideoCallback
from rollscope.loggers import MemoryLogger

SMALL = {
    "num_envs": 4,
    "rollout_length": 16,
    "num_epochs": 1,
    "num_minibatches": 1,
    "hidden_sizes": (8,),
    "normalize_obs": False,
    "normalize_rewards": False,
    "learning_rate_schedule": "constant",  # so that a longer run can use the same compiled update
}
EXAMPLES = Path(__file__).parents[2] / "examples" / "envs"

needs_opengl = pytest.mark.skipif(
    os.environ.get("MUJOCO_GL") not in ("egl", "osmesa"), reason="set MUJOCO_GL to egl or osmesa"
)


def train(env, updates, *callbacks, level="episodes", episode_metrics=None, resume=None, **settings):
    settings = SMALL | settings
    config = PPOConfig(total_steps=updates * settings["num_envs"] * settings["rollout_length"], **settings)
    memory, metrics = MemoryLogger(), MetricsCallback(level, episode_metrics=episode_metrics)
    Trainer(env, config, loggers=[memory], callbacks=[metrics, *callbacks]).fit(resume=resume)
    return memory.records


def series(records, key):
    values = [record.scalars[key] for record in records if key in record.scalars]
    assert values, f"{key} is not among {sorted({key for record in records for key in record.scalars})}"
    return np.array(values)


def total(records, name):
    """Of `episode/<name>`, over all episodes."""
    counts = series(records, "episode/count")
    return counts[counts > 0] @ series(records, f"episode/{name}/mean")


def assert_same_episodes(records, ours, theirs, other_records=None):
    for field in ("mean", "std", "min", "max"):
        expected = series(other_records or records, f"episode/{theirs}/{field}")
        assert series(records, f"episode/{ours}/{field}") == pytest.approx(expected, rel=1e-4, abs=1e-4)


def assert_life_cycle(env, folder, *, video=True):
    """Train with evaluation, a film and a checkpoint, then resume. Gives the records of both runs."""
    extras = [EvalCallback(10**6, 3, max_steps=30), CheckpointCallback(folder)]
    if video:
        extras.append(VideoCallback(10**6, max_steps=4))
    first = train(env, 2, *extras)
    assert series(first, "eval/episode/count").tolist() == [3]
    if video:
        (film,) = [record.media["video"] for record in first if "video" in record.media]
        assert min(film.width, film.height) >= 100
    resumed = train(env, 4, resume=folder)
    assert sorted({record.step for record in resumed}) == [192, 256]
    return first + resumed


def play(env, policy, steps, num_envs=3):
    """The first observations, then outcomes by time, under `policy(key, obs)`."""
    envs = env.vectorized(num_envs, 0)

    def step(carry, keys):
        state, outcome = envs.step(keys[0], carry[0], policy(keys[1], carry[1]))
        return (state, outcome.obs), outcome

    def run(key):
        state, obs = envs.reset(key)
        return obs, jax.lax.scan(step, (state, obs), jax.random.split(key, (steps, 2)))[1]

    with closing(envs):
        return jax.device_get(jax.jit(run)(jax.random.key(0)))


def assert_draws(env):
    assert env.can_render
    envs = env.vectorized(1, 0, render=True)
    with closing(envs):
        frame = envs.render(jax.jit(envs.reset)(jax.random.key(0))[0])
    assert (frame.dtype, frame.shape[2]) == (np.uint8, 3)
    assert frame.std() > 0


def run_example(name, folder, steps):
    variables = {**os.environ, "TOTAL_STEPS": str(steps), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(
        [sys.executable, EXAMPLES / name],
        cwd=folder,
        env=variables,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1])
