import io
import logging
import math

import jax
import jax.numpy as jnp
import pytest
from PIL import Image

from rollscope import ALL, Callback, MetricsCallback, Monitor, Record, Reporter, Trainer
from rollscope.callbacks import (
    CheckpointCallback,
    DatasetProfileCallback,
    EarlyStoppingCallback,
    EvalCallback,
    VideoCallback,
)
from rollscope.callbacks.trainer.checkpoint_store import saved_steps
from rollscope.callbacks.trainer.training import TrainerCallback
from rollscope.envs import Discrete, Env, Step, make
from rollscope.envs.env import Batched
from rollscope.loggers import MemoryLogger, TensorBoardLogger, WandbLogger
from tests.helpers import ROOT, curves, tiny_config, train
from tests.readback import read_tensorboard, read_wandb

ROLLOUTS = ROOT / "examples/data/rollouts.jsonl"


class Uneven(Env):
    """Env 0 has 1-step episodes of return 0, and env 1 has 4-step episodes of return 4."""

    action_space = Discrete(2)

    def reset(self, key):
        return (0, 0), jnp.zeros(4)

    def step(self, key, state, action):
        long, time = state
        return Step((long, time + 1), jnp.zeros(4), long * 1.0, time >= 3 * long)

    def vectorized(self, num_envs, seed, render=False):
        class ByIndex(Batched):
            def reset(self, key):
                state, obs = super().reset(key)
                return state.replace(envs=(jnp.arange(num_envs), state.envs[1])), obs

        return ByIndex(self, num_envs)


@pytest.mark.heavy
def test_evaluation_does_not_favour_short_episodes_or_touch_training():
    evaluations = (
        EvalCallback(256, 2, env=Uneven()),
        EvalCallback(256, 2, env=Uneven(), max_steps=2, prefix="cut"),
    )
    result, records = train(MetricsCallback("episodes"), *evaluations)
    found = result.scalars
    assert (found["eval/episode/return/mean"], found["eval/episode/count"]) == (2, 2)
    assert (found["cut/episode/length/max"], found["cut/episode/truncated_rate"]) == (2, 0.5)
    assert found["throughput/eval_sps"] > 0
    assert [record.step for record in records if "eval/episode/count" in record.scalars] == [256, 384]
    assert curves(train(MetricsCallback("episodes"))[1]).items() < curves(records).items()


@pytest.mark.heavy
def test_evaluation_reduces_env_metrics_as_training_does():
    metrics = MetricsCallback("episodes", episode_metrics={"pole_tilt": "last"})
    found = train(metrics, EvalCallback(10_000, 4), config=tiny_config(1))[0].scalars
    assert found["eval/episode/pole_tilt/min"] > math.radians(12)  # where the pole has fallen


@pytest.mark.heavy
@pytest.mark.parametrize(("scales", "saved"), [((1, math.nan), [128]), ((math.nan, math.nan), [])])
def test_a_checkpoint_is_saved_while_any_seed_is_finite(scales, saved, tmp_path):
    class Spoil(TrainerCallback):
        def act(self, training):
            policy = training.policy
            params = jax.tree.map(lambda leaf: (leaf.T * jnp.array(scales)).T, policy.params)
            training.state = training.state.replace(policy=policy.replace(params=params))

    train(Spoil(), CheckpointCallback(tmp_path, best_key=None), config=tiny_config(1, seeds=2))
    assert list(saved_steps(tmp_path)) == saved


@pytest.mark.heavy
def test_a_video_and_a_profile_reach_both_trackers(tmp_path):
    loggers = [TensorBoardLogger(tmp_path / "tb"), WandbLogger(dir=tmp_path)]
    callbacks = [VideoCallback(10_000, max_steps=20), DatasetProfileCallback(ROLLOUTS)]
    Trainer(make("pendulum"), tiny_config(1), loggers=loggers, callbacks=callbacks).fit()
    for tracker in (read_tensorboard(tmp_path / "tb"), read_wandb(tmp_path)):
        ((step, gif),) = tracker.videos["video"]
        assert (step, Image.open(io.BytesIO(getattr(gif, "gif", gif))).n_frames > 5) == (128, True)
        ((_, table),) = tracker.tables["profile/per_task"]
        assert len(table.rows) == tracker.values("profile/tasks")[0] > 0


def test_a_video_needs_an_env_that_renders():
    with pytest.raises(ValueError, match="`render`, which Uneven lacks"):
        train(VideoCallback(100), env=Uneven())


def test_a_trainers_callback_says_so_in_another_loop():
    with pytest.raises(ValueError, match="EvalCallback works only with rollscope's Trainer"):
        Reporter(Monitor([EvalCallback(100)]), [])


@pytest.mark.parametrize(
    ("options", "values", "stops_at"),
    [
        ({"target": 3}, [1, 2, 3, 4], 2),
        ({"target": 1, "mode": "min"}, [3, float("nan"), 0], 2),
        ({"patience": 2}, [1, 2, 2, 3, 1, 1, 9], 5),
        ({"patience": 2, "min_delta": 0.5}, [1, 1.2, 1.4, 9], 2),
        ({"target": 5}, [[9, 0], [9, 1]], 1),
        ({"target": 5}, [[9, None], [None, 0], [9, float("nan")], [9, None], [None, 1]], 4),
    ],
)
def test_early_stopping(options, values, stops_at):
    with Reporter(Monitor([EarlyStoppingCallback("x", **options)]), []) as reporter:
        for step, value in enumerate(values):
            reporter.log({"other": 1}, step)
            reporter.log([{"x": each} for each in (value if isinstance(value, list) else [value])], step)
            if reporter.stop_reason:
                break
    assert (step, bool(reporter.stop_reason)) == (stops_at, True)


def test_early_stopping_waits_for_all_seeds_while_a_callback_logs_between_them():
    class Note(Callback):
        def on_report(self, record, reporter):
            if "x" in record.scalars:
                reporter.log({"note": 1})

    with Reporter(Monitor([EarlyStoppingCallback("x", target=5), Note()]), []) as reporter:
        reporter.log([{"x": 9}, {"x": 0}], 1)
        assert reporter.stop_reason is None
        reporter.log([{"x": 9}, {"x": 3}], 2)
        assert reporter.stop_reason == "x reached 6"


def test_early_stopping_on_a_misspelt_key_says_so(caplog):
    with (
        caplog.at_level(logging.WARNING),
        Reporter(Monitor([EarlyStoppingCallback("retrun", target=1)]), []) as reporter,
    ):
        reporter.log({"return": 5})
    assert "never logged. The nearest keys: return" in caplog.text


EVERY_CALLBACK = {
    "metrics": lambda folder: MetricsCallback(ALL),
    "eval": lambda folder: EvalCallback(256, 2),
    "video": lambda folder: VideoCallback(256, max_steps=4),
    "checkpoint": lambda folder: CheckpointCallback(folder / "own", 256),
    "early stopping": lambda folder: EarlyStoppingCallback("episode/count", patience=99),
    "profile": lambda folder: DatasetProfileCallback(ROLLOUTS),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_CALLBACK)
def test_every_callback_goes_through_one_life_cycle(name, tmp_path):
    """With two seeds: start, report, end, and then a resume in a new trainer, as if never interrupted."""

    def fit(updates, folder, resume=False):
        config, memory = tiny_config(updates, seeds=2, learning_rate_schedule="constant"), MemoryLogger()
        callbacks = [EVERY_CALLBACK[name](folder), CheckpointCallback(folder / "state")]
        trainer = Trainer(make("cartpole"), config, loggers=[memory], callbacks=callbacks)
        trainer.fit(resume=folder / "state" if resume else None)
        assert all(isinstance(record, Record) for record in memory.records)
        assert all(type(value) is float for record in memory.records for value in record.scalars.values())
        if updates < 4:  # only the first part ends here
            memory.records[-1].media.pop("diagnosis", None)
        return [(record.run, record.step, curves([record]), record.media) for record in memory.records]

    assert fit(2, tmp_path / "a") + fit(4, tmp_path / "a", resume=True) == fit(4, tmp_path / "b")
