"""A run knows what it is: its config tells it from others, and a resume compares all of it."""

import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import yaml

from rollscope import Callback, InputError, MetricsCallback, PPOConfig, Trainer
from rollscope.callbacks import CheckpointCallback
from rollscope.callbacks.trainer import checkpoint_store
from rollscope.cli import main
from rollscope.envs import Discrete, Env, Step, make
from rollscope.loggers import JsonlLogger, read_jsonl
from tests.helpers import curves, tiny_config

pytestmark = pytest.mark.heavy

SECRET = "s3cr3t-value-123"
PAYING = f"{__name__}:Paying"
TINY = ["train", "--num-envs=2", "--rollout-length=4", "--num-minibatches=1", "--level=episodes"]
TINY += ["--hidden-sizes=2", "--learning-rate-schedule=constant"]  # so that runs of any length compile alike


class Paying(Env):
    """Pays `scale + bonus` for an episode of one step."""

    action_space = Discrete(2)

    def __init__(self, scale=1, bonus=0, api_key=None):
        self.pay = scale + bonus

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        return Step(state, state, jnp.float32(self.pay), True)


class Other(Paying):
    pass


def command(folder, *flags, steps=16):
    return main([*TINY, "--logdir", str(folder), "--total-steps", str(steps), *flags])


def options(**values):
    return [word for key, value in values.items() for word in ("--env-option", f"{key}={value}")]


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "wandb" not in path.parts
    }


def logged_config(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])["start"]["config"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert command(folder, "--env", PAYING, *options(scale=100, bonus=1)) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))


def test_env_options_merge_by_key_and_a_change_must_be_declared(run, capsys):
    before = contents(run)
    assert command(run, "--resume", *options(bonus=-2), steps=32) == 2
    refusal = capsys.readouterr().err
    assert "env_options.bonus was 1 and is now -2. If that is meant, give --allow-change bonus" in refusal
    assert contents(run) == before

    assert command(run, "--resume", *options(bonus=-2), "--allow-change", "bonus", steps=32) == 0
    assert yaml.safe_load((run / "config.yaml").read_text())["env_option"] == ["scale=100", "bonus=-2"]
    returns = [record.scalars["episode/return/mean"] for record in read_jsonl(run / "metrics.jsonl")]
    assert returns == [101, 101, 98, 98]
    # The first env's best stays on the disk, but its higher score says nothing of the second env.
    assert checkpoint_store.saved_steps(run / "checkpoints") == [16, 24, 32]
    assert checkpoint_store.load(run / "checkpoints", best=True).meta["updates"] == 4


def test_a_config_with_fields_of_the_users_own_resumes(run):
    class Settings(PPOConfig):
        note: str = ""

    config = Settings(**checkpoint_store.load(run / "checkpoints").meta["config"] | {"total_steps": 8})
    with pytest.raises(InputError, match="at step 16 already"):
        Trainer(make(PAYING, scale=100, bonus=1), config).fit(resume=run / "checkpoints")


def test_an_end_that_the_run_has_passed_is_refused(run, capsys):
    before = contents(run)
    assert command(run, "--resume", steps=8) == 2
    assert "total_steps is 8, but the run is at step 16 already" in capsys.readouterr().err
    assert contents(run) == before


def test_what_defines_the_steps_cannot_be_declared(run, capsys):
    assert command(run, "--resume", "--seed", "1", "--allow-change", "seed") == 2
    assert capsys.readouterr().err.endswith("seed was 0 and is now 1.\n")


def test_a_checkpoint_without_options_resumes_and_config_yaml_stands_in(run, capsys):
    for file in run.glob("checkpoints/*/meta/metadata"):
        meta = json.loads(file.read_text())
        del meta["parts"], meta["env_changes"]
        file.write_text(json.dumps(meta))
    assert command(run, "--resume", *options(bonus=2), steps=24) == 2
    assert "bonus was 1 and is now 2" in capsys.readouterr().err
    assert command(run, "--resume", steps=24) == 0


def test_a_secret_option_is_stored_nowhere_and_the_run_resumes(tmp_path, capsys):
    assert command(tmp_path, "--env", PAYING, *options(api_key=SECRET, scale=101)) == 0
    assert logged_config(tmp_path)["env_options"] == {"scale": 101, "bonus": 0, "api_key": "***"}
    assert command(tmp_path, "--resume", steps=24) == 2
    assert "Give this again: --env-option api_key=..." in capsys.readouterr().err
    assert command(tmp_path, "--resume", *options(api_key=f"{SECRET}-new"), steps=24) == 0
    assert main(["eval", str(tmp_path), "--episodes", "2", *options(api_key=SECRET)]) == 0
    assert "The mean return of 2 episodes is 101" in capsys.readouterr().out
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_a_sweep_over_envs_gives_each_a_run_of_its_own(tmp_path, capsys):
    assert command(tmp_path, "--sweep", "env=cartpole,pong") == 2
    assert not any(tmp_path.iterdir())
    assert command(tmp_path, "--sweep", f"env={PAYING},{__name__}:Other", *options(scale=100, bonus=1)) == 0
    assert command(tmp_path) == main(["eval", str(tmp_path)]) == 2
    folders = {env: next(tmp_path.glob(f"*-{env}")) for env in ("Paying", "Other")}
    assert f"Name one of its folders: {folders['Paying'].name}, " in capsys.readouterr().err
    assert main(["train", "--resume", "--logdir", str(tmp_path), "--total-steps", "24"]) == 0
    for env, folder in folders.items():
        assert (logged_config(folder)["env"], logged_config(folder)["env_options"]["scale"]) == (env, 100)
        assert read_jsonl(folder / "metrics.jsonl")[-1].step == 24


@pytest.mark.parametrize(
    ("last", "flag", "cause"),
    [
        ("gymnasium:CartPole-v1", "--seeds=2", "gymnasium:CartPole-v1 is stepped on the host"),
        (PAYING, "--video-every=8", "`render`, which Paying lacks"),
    ],
)
def test_a_sweep_over_envs_refuses_its_last_before_the_first_trains(tmp_path, last, flag, cause, capsys):
    assert command(tmp_path, "--sweep", f"env=cartpole,{last}", flag) == 2
    assert cause in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_fit_compares_a_librarys_options_but_not_how_the_env_is_stepped(tmp_path):
    def fit(updates, allowed=(), **options):
        env, config = (
            make("gymnasium:Pendulum-v1", **options),
            tiny_config(updates, num_envs=2, learning_rate_schedule="constant"),
        )
        trainer = Trainer(env, config, loggers=[], callbacks=[CheckpointCallback(tmp_path)])
        return trainer.fit(resume=tmp_path, allow_changes=allowed).step

    fit(1, g=9.8)
    with pytest.raises(InputError, match=r"env_options.g was 9.8 and is now 1\."):
        fit(2, g=1)
    with pytest.raises(InputError, match=r"env_options.g was 9.8 and is now not set"):
        fit(2)
    assert fit(2, ["g"], g=1, metrics=[]) == 64


def test_a_finished_optimizer_is_logged_and_compared_by_its_numbers(tmp_path):
    def fit(peak, updates):
        optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, peak, 10, 100))
        loggers, callbacks = [JsonlLogger(tmp_path / "metrics.jsonl")], [CheckpointCallback(tmp_path / "c")]
        trainer = Trainer(
            Paying(), tiny_config(updates), loggers=loggers, callbacks=callbacks, optimizer=optimizer
        )
        return trainer.fit(resume=tmp_path / "c").step

    fit(0.01, 1)
    with pytest.raises(InputError, match=r"optimizer.end_value was 0.01 and is now 0.02"):
        fit(0.02, 2)
    assert fit(0.01, 2) == 256
    assert logged_config(tmp_path)["optimizer"]["b1"] == 0.9


class Raises(Callback):
    def __init__(self, error):
        self.error = error

    def on_report(self, record, reporter):
        if self.error and record.step == 256:
            raise self.error


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_a_callbacks_exception_leaves_a_checkpoint_that_the_logs_reach(tmp_path, error):
    def fit(folder, error=None):
        callbacks = [MetricsCallback("losses"), CheckpointCallback(folder / "c"), Raises(error)]
        loggers = [JsonlLogger(folder / "m.jsonl")]
        return Trainer(Paying(), tiny_config(6), loggers=loggers, callbacks=callbacks).fit(
            resume=folder / "c"
        )

    with pytest.raises(error):
        fit(tmp_path / "broken", error)
    (saved,) = checkpoint_store.saved_steps(tmp_path / "broken/c")
    assert 256 <= saved == read_jsonl(tmp_path / "broken/m.jsonl")[-1].step < 768
    resumed, unbroken = (fit(tmp_path / name) for name in ("broken", "unbroken"))
    jax.tree.map(np.testing.assert_array_equal, resumed.policy, unbroken.policy)
    assert curves(read_jsonl(tmp_path / "broken/m.jsonl")) == curves(
        read_jsonl(tmp_path / "unbroken/m.jsonl")
    )


def test_logs_are_on_the_disk_before_a_checkpoint_and_it_before_the_last_is_pruned(tmp_path, monkeypatch):
    synced, seen = {}, []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        synced[status.st_ino] = status.st_size

    def is_synced(path):
        return synced.get(path.stat().st_ino) == path.stat().st_size

    def save(folder, step, *arguments, real=checkpoint_store.save):
        seen.append(is_synced(log) and read_jsonl(log)[-1].step == step)
        real(folder, step, *arguments)

    def prune(folder, keep, real=checkpoint_store._prune):
        newest = folder / str(checkpoint_store.saved_steps(folder)[-1])
        seen.append(all(map(is_synced, (folder, newest, *newest.rglob("*")))))
        real(folder, keep)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(checkpoint_store, "save", save)
    monkeypatch.setattr(checkpoint_store, "_prune", prune)
    log, callbacks = (
        tmp_path / "m.jsonl",
        [MetricsCallback("losses"), CheckpointCallback(tmp_path / "c", 128)],
    )
    Trainer(Paying(), tiny_config(3), loggers=[JsonlLogger(log)], callbacks=callbacks).fit()
    assert seen == [True] * 6
