"""What a config becomes on its way to a logger: plain values, with no secret among them."""

import json
import sys
from functools import partial, wraps

import optax
import pytest

from rollscope import InputError, Monitor, Reporter
from rollscope.core.masking import Masker
from rollscope.envs import make
from rollscope.loggers import JsonlLogger, Logger, MlflowLogger, RunInfo, TensorBoardLogger, WandbLogger
from tests.readback import read_tensorboard, read_wandb

SECRET = "hunter2-hunter2"


def logged(**config):
    return RunInfo(config).config


@pytest.mark.parametrize(
    "name",
    [
        "api_key",
        "apiKey",
        "policy_api_key_2",
        "db_pass",
        "github_pat",
        "HF_TOKEN",
        "X-Auth-Token",
        "password",
    ],
)
def test_a_secret_is_masked_by_its_name_and_wherever_else_it_stands(name):
    config = {"server": {name: SECRET}, "command": f"run {SECRET}"}
    assert logged(**config) == Masker(config).tree(config) == {"server": {name: "***"}, "command": "run ***"}


@pytest.mark.parametrize(
    "text",
    [
        "https://{}@host/repo",
        "postgresql://me:{}@host/db",
        "https://host/?a=1&token={}",
        "serve --api-key {}",
    ],
)
def test_a_secret_is_masked_inside_text(text):
    assert logged(address=text.format(SECRET)) == {"address": text.format("***")}


def test_ordinary_settings_with_similar_names_stay():
    config = {
        "max_tokens": 512,
        "task_key": "task_id",
        "eos_token": "</s>",
        "tokenizer": "gpt2",
        "pass_threshold": 1,
    }
    config |= {
        "api_key_env": "MY_KEY",
        "use_auth": True,
        "path": "ssh://git@host/repo",
        "pass@k": 4,
        "api_key": None,
    }
    assert logged(**config) == config


@pytest.mark.heavy
def test_no_file_of_any_tracker_holds_a_secret(tmp_path, monkeypatch):
    import wandb

    asked = []
    spy = wraps(wandb.init)(lambda real=wandb.init, **given: asked.append(given) or real(**given))
    monkeypatch.setattr(wandb, "init", spy)
    monkeypatch.setattr(sys, "argv", ["train.py", "--api-key", SECRET])
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    loggers = [WandbLogger(dir=tmp_path, config={"db_pass": SECRET}), JsonlLogger(tmp_path / "m.jsonl")]
    loggers += [TensorBoardLogger(tmp_path / "tb"), MlflowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())]
    config, runs = {"api_key": SECRET, "max_tokens": 7}, [{"seed": 0, "auth_token": SECRET}]
    with Reporter(Monitor([]), loggers, config=config, runs=runs) as reporter:
        reporter.log([{"x": 1}], step=1)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert read_wandb(tmp_path).config["max_tokens"] == 7
    assert read_tensorboard(next(tmp_path.rglob("*tfevents*")).parent).config["api_key"] == "***"
    assert asked[0]["settings"]["x_disable_meta"]  # those notes hold the command line


def test_no_message_holds_a_secret(caplog):
    class Failing(Logger):
        def write(self, record):
            raise OSError(f"https://me:{SECRET}@host is down")

    with Reporter(Monitor([]), [Failing()]) as reporter:
        reporter.log({"x": 1})
    assert "https://me:***@host is down" in caplog.text
    with pytest.raises(InputError, match=r"cannot be made with api_key='\*\*\*'") as refusal:
        make("rollscope.envs:CartPole", api_key=SECRET)
    assert SECRET not in str(refusal.value)


def own_schedule(peak):
    return lambda step: peak / (1 + step)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda peak: optax.linear_schedule(peak, 0, 100),
        lambda peak: optax.warmup_cosine_decay_schedule(0, peak, 10, 100),
        lambda peak: optax.piecewise_constant_schedule(1, {10: peak}),
        lambda peak: partial(max, peak),
        own_schedule,
    ],
)
def test_schedules_differ_by_their_values_alone(schedule):
    first, again, other = (json.dumps(logged(lr=schedule(peak))) for peak in (0.125, 0.125, 0.25))
    assert first == again != other
    assert "0.125" in first


def test_data_in_a_config_is_told_apart_by_a_checksum():
    first, other = (logged(levels=list(range(start, start + 5000)))["levels"] for start in (0, 1))
    assert first != other
    assert first.startswith("5,000 entries")
