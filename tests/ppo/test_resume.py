import json
import signal
import sys
import time

import jax
import numpy as np
import optax
import pytest

from rollscope import ALL, Callback, MetricsCallback, Trainer
from rollscope.callbacks import CheckpointCallback, EarlyStoppingCallback, EvalCallback
from rollscope.callbacks.trainer import checkpoint_store
from rollscope.envs import make
from rollscope.loggers import JsonlLogger, TensorBoardLogger, WandbLogger, read_jsonl
from tests.helpers import curves, output_of, python, tiny_config, train
from tests.readback import read_tensorboard, read_wandb

pytestmark = pytest.mark.heavy

UPDATES = 14


class Kill(Callback):
    """Sends a real signal to its own process, at a known step."""

    def __init__(self, number):
        self.number = number

    def on_report(self, record, reporter):
        if self.number and record.step == (9 if self.number == signal.SIGKILL else 3) * 128:
            number, self.number = self.number, None
            time.sleep(4 if number == signal.SIGKILL else 0)  # steps after the checkpoint reach the disk
            signal.raise_signal(number)


def fit(folder, kill=None, resume=False):
    loggers = [TensorBoardLogger(f"{folder}/tb"), JsonlLogger(f"{folder}/m.jsonl"), WandbLogger(dir=folder)]
    callbacks = [
        CheckpointCallback(f"{folder}/checkpoints", every_steps=6 * 128),
        MetricsCallback(ALL, episode_window=8),
        EvalCallback(4 * 128, num_episodes=2),
        Kill(kill),
    ]
    trainer = Trainer(make("cartpole"), tiny_config(UPDATES), loggers=loggers, callbacks=callbacks)
    return trainer.fit(resume=f"{folder}/checkpoints" if resume else None)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return fit(folder), folder


@pytest.mark.parametrize(
    ("number", "status"),
    [
        (signal.SIGTERM, 143),
        pytest.param(signal.SIGINT, -signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(unbroken, tmp_path, number, status):
    output_of(python(__file__, tmp_path, int(number)), status)
    saved, written = (
        checkpoint_store.saved_steps(tmp_path / "checkpoints")[-1],
        read_tensorboard(tmp_path / "tb"),
    )
    if number == signal.SIGKILL:
        assert saved == 6 * 128 < written.steps("episode/count")[-1]
    else:
        assert saved == written.steps("episode/count")[-1] < UPDATES * 128

    result, (expected, folder) = fit(tmp_path, resume=True), unbroken
    jax.tree.map(np.testing.assert_array_equal, result.policy, expected.policy)
    assert curves(read_jsonl(tmp_path / "m.jsonl")) == curves(read_jsonl(folder / "m.jsonl"))
    for key in ("episode/return/mean", "losses/critic/mean", "eval/episode/return/mean"):
        wanted = read_tensorboard(folder / "tb").scalars[key]
        assert read_tensorboard(tmp_path / "tb").scalars[key] == wanted
        assert dict(read_wandb(tmp_path).scalars[key]) == pytest.approx(dict(wanted))  # one run, by its id


def test_a_checkpoint_that_does_not_fit_is_refused_with_the_difference(unbroken):
    checkpoints = unbroken[1] / "checkpoints"
    with pytest.raises(
        ValueError, match=r"num_envs was 8 and is now 4; hidden_sizes was \[8\] and is now \[9\]"
    ):
        train(config=tiny_config(num_envs=4, hidden_sizes=(9,)), resume=checkpoints)
    with pytest.raises(ValueError, match="env was 'cartpole' and is now 'pendulum'"):
        train(env="pendulum", resume=checkpoints)
    with pytest.raises(ValueError, match=r"train/optimizer/.* was absent"):
        train(optimizer=optax.sgd(0.1, momentum=0.9), config=tiny_config(UPDATES), resume=checkpoints)
    with pytest.raises(ValueError, match="activation was 'tanh' and is now 'relu'"):
        Trainer(make("cartpole"), tiny_config(activation="relu")).load_policy(checkpoints)
    with pytest.raises(ValueError, match="already holds a run"):
        train(CheckpointCallback(checkpoints))


def test_a_newer_or_damaged_checkpoint_is_refused(tmp_path):
    checkpoint_store.save(tmp_path, 1, checkpoint_store.Checkpoint({"x": np.ones(2)}, {}), None, keep=1)
    meta = tmp_path / "1/meta/metadata"
    meta.write_text(json.dumps({**json.loads(meta.read_text()), "format_version": 99}))
    with pytest.raises(ValueError, match="format version 99"):
        train(resume=tmp_path)
    meta.write_text("{")
    with pytest.raises(ValueError, match="cannot be read"):
        train(resume=tmp_path)


def test_episodes_that_a_new_callback_joins_midway_are_not_counted(tmp_path):
    train(CheckpointCallback(tmp_path), env="pendulum", config=tiny_config(1))
    with pytest.warns(UserWarning, match="Episodes, which starts afresh"):
        result, _ = train(
            MetricsCallback("episodes"), env="pendulum", config=tiny_config(25), resume=tmp_path
        )
    assert [result.scalars[f"episode/{key}"] for key in ("faulty", "total", "length/min")] == [8, 8, 200]


def test_every_stored_array_is_restored_or_named(unbroken, tmp_path):
    stored = checkpoint_store.load(unbroken[1] / "checkpoints")

    def resume(folder, rename):
        arrays = {rename(name): array for name, array in stored.arrays.items()}
        meta = {**stored.meta, "names": list(arrays)}
        checkpoint_store.save(folder, UPDATES * 128, checkpoint_store.Checkpoint(arrays, meta), None, keep=1)
        train(MetricsCallback("episodes", episode_window=8), config=tiny_config(UPDATES), resume=folder)

    with pytest.raises(ValueError, match="monitor/clock/steps/low was absent"):
        resume(tmp_path / "a", lambda name: name.replace("clock", "watch"))
    with pytest.warns(
        UserWarning, match="does not use: monitor/callbacks/Health/.*Health/tick, .*stray/first_entropy"
    ):
        resume(
            tmp_path / "b",
            lambda name: name.replace("monitor/callbacks/Health/first_entropy", "stray/first_entropy"),
        )


class Score(Callback):
    def on_report(self, record, reporter):
        record.scalars["score"] = [1, 9, 3, 4, 5, 6, 7, 8][record.step // 128 - 1]


def test_the_last_and_the_best_are_kept_and_early_stopping_remembers(tmp_path):
    def callbacks():
        keeper = CheckpointCallback(tmp_path, 128, keep_last=1, best_key="score")
        return Score(), EarlyStoppingCallback("score", patience=3), keeper

    train(*callbacks(), config=tiny_config(2, learning_rate_schedule="constant"))
    second = Trainer(make("cartpole"), tiny_config()).load_policy(tmp_path)
    train(*callbacks(), config=tiny_config(4, learning_rate_schedule="constant"), resume=tmp_path)
    result, _ = train(*callbacks(), config=tiny_config(8, learning_rate_schedule="constant"), resume=tmp_path)
    assert result.stop_reason == "score did not improve in 3 reports"
    assert result.step in (5 * 128, 6 * 128)
    assert checkpoint_store.saved_steps(tmp_path) == [2 * 128, result.step]
    best = Trainer(make("cartpole"), tiny_config()).load_policy(tmp_path, best=True)
    jax.tree.map(np.testing.assert_array_equal, best, second)


@pytest.mark.heavy
def test_scores_of_another_key_are_not_ranked_together(tmp_path):
    for updates, key in ((1, "episode/total"), (2, "learning_rate")):
        callbacks = (
            MetricsCallback("episodes,losses"),
            CheckpointCallback(tmp_path, keep_last=1, best_key=key),
        )
        train(*callbacks, config=tiny_config(updates, learning_rate_schedule="constant"), resume=tmp_path)
    assert checkpoint_store.load(tmp_path, best=True).meta["updates"] == 2
    assert checkpoint_store.saved_steps(tmp_path) == [128, 256]


if __name__ == "__main__":
    fit(sys.argv[1], kill=int(sys.argv[2]))
