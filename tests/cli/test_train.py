import pytest
import yaml

from rollscope import InputError, PPOConfig
from rollscope.cli import main
from rollscope.loggers import read_jsonl
from tests.helpers import output_of, python
from tests.readback import read_tensorboard, read_wandb


@pytest.mark.heavy
def test_a_run_from_a_file_and_flags_and_its_resume(tmp_path, capsys):
    settings, logdir = tmp_path / "settings.yaml", tmp_path / "my run"
    settings.write_text(
        "\ufeffnum-envs: 6\r\nrollout_length: 8\r\nseed: 1\r\nlearning_rate: 1e-3\r\nlevel: [losses]",
        "utf-8",
    )
    flags = ["--num-minibatches", "3", "--seed", "2", "--hidden-sizes", "4,4", "--percentiles", "5,50", "95"]
    assert (
        main(["train", "--config", str(settings), "--logdir", str(logdir), "--total-steps", "1e2", *flags])
        == 0
    )
    assert f"tensorboard --logdir '{logdir}/tensorboard'" in capsys.readouterr().out
    saved = yaml.safe_load((logdir / "config.yaml").read_text())
    assert [saved[name] for name in ("num_envs", "seed", "hidden_sizes", "percentiles")] == [
        6,
        2,
        [4, 4],
        [5, 50, 95],
    ]

    assert main(["train", "--logdir", str(logdir)]) == 2
    assert main(["train", "--logdir", str(logdir), "--resume", "--gamma", "0.5"]) == 2
    refusals = capsys.readouterr().err
    assert "already holds a run" in refusals
    assert "gamma was 0.99 and is now 0.5" in refusals

    assert (
        main(["train", "--logdir", str(logdir), "--resume", "--total-steps", "240", "--report-every", "auto"])
        == 0
    )
    assert yaml.safe_load((logdir / "config.yaml").read_text())["report_every"] == "auto"
    steps = [48, 96, 144, 192, 240]
    assert [record.step for record in read_jsonl(logdir / "metrics.jsonl")] == steps
    assert read_tensorboard(logdir / "tensorboard").steps("losses/actor/p95") == steps
    assert read_wandb(logdir / "wandb").steps("losses/actor/p95") == steps


@pytest.mark.parametrize(
    ("flags", "file", "message"),
    [
        (["--sweep", "gamma"], "", "takes setting=values"),
        ([], "sweep: {num_envs: [4, 8]}", "'num_envs' cannot be swept"),
        (["--level", "most"], "", "Choose from: none, losses"),
        (["--env", "pong"], "", "Choose from: cartpole, pendulum"),
        (["--percentiles", "50,101"], "", "percentiles is '101'"),
        (["--num-minibatches", "7"], "", "must divide"),
        (["--env-option", "fast"], "", "key=value"),
        (["--env", "json:JSONDecoder"], "", "json has no subclass of rollscope.envs.Env"),
        (["--env", "nowhere:Maze"], "", "No module named 'nowhere'"),
        (["--eval-at-start"], "", "needs --eval-every"),
        (["--eval-every", "1.5e0"], "", "eval_every is"),
        ([], "hidden_sizes:", "hidden_sizes is None"),
        ([], "total_steps: true", "total_steps is True"),
        (["--devices", "64"], "", "JAX sees"),
        ([], "num_env: 3", "there is no setting 'num_env'"),
        ([], "- 3", "setting: value"),
        ([], "a: [", "not valid YAML"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(flags, file, message, tmp_path, capsys):
    (tmp_path / "settings.yaml").write_text(file)
    assert (
        main(
            ["train", "--logdir", str(tmp_path / "run"), "--config", str(tmp_path / "settings.yaml"), *flags]
        )
        == 2
    )
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_settings_are_taken_as_people_write_them(monkeypatch):
    seen = []

    def refuse(options, *_):
        seen.append(options)
        raise InputError("far enough")

    monkeypatch.setattr("rollscope.cli.train._trainer", refuse)
    flags = "--eval-every 1e5 --max-grad-norm none --activation ReLU --recurrent LSTM --project None"
    main(["train", *flags.split(), "--env-option", "g=1e-3", "--env-option", "h=[2E1, '1e3', 3]"])
    (options,) = seen
    assert (options.eval_every, options.max_grad_norm, options.project) == (100_000, None, "None")
    assert (options.activation, options.recurrent) == ("relu", "lstm")
    assert options.env_options() == {"g": 0.001, "h": [20, "1e3", 3]}


def test_help_has_every_setting_and_imports_no_jax():
    code = (
        "import sys; from rollscope.cli import main; main(['train', '--help']); print('jax' in sys.modules)"
    )
    output = output_of(python("-c", code, COLUMNS="200"))
    assert [name for name in PPOConfig.model_fields if f"--{name.replace('_', '-')}" not in output] == []
    assert "Example: rollscope train" in output
    assert output.split()[-1] == "False"
