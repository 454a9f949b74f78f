import json

import pytest

from rollscope.cli import main
from tests.datasets.files import EXAMPLE_TASKS, read, rollouts_with, verl_rollout, write
from tests.readback import read_tensorboard, read_wandb


@pytest.fixture
def profiles(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("before", "after")]
    for path, rewards in zip(paths, ({0: [0, 0], 1: [1, 1]}, {1: [1, 1], 0: [0, 1], 2: [0]}), strict=True):
        assert main(["profile", write(tmp_path / "rollouts", rollouts_with(rewards)), "-o", path]) == 0
    capsys.readouterr()
    return paths


def test_in_words(profiles, capsys):
    assert main(["compare", *profiles]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "2 tasks in both: 1 improved, 0 worsened, 1 unchanged"
    assert {"avg_reward 0.5 0.75 0.25 0 to 0.5", "always_fails mixed 1"} <= set(lines)


def test_json_output_and_logdir(profiles, tmp_path, capsys):
    logdir, output = tmp_path / "run", tmp_path / "changes"
    assert main(["compare", *profiles, "--json", "-o", str(output), "--logdir", str(logdir)]) == 0
    assert json.loads(capsys.readouterr().out)["only_after"] == 1
    assert [(row["task"], row["change"]) for row in read(output)] == [("0", 0.5), ("1", 0)]
    for run in read_tensorboard(logdir / "tensorboard"), read_wandb(logdir):
        assert run.values("compare/avg_reward/change") == [0.25]
        assert [row[0] for row in run.tables["compare/per_task"][0][1].rows] == ["1", "0"]


def test_mistakes(profiles, capsys):
    assert main(["compare", profiles[0], EXAMPLE_TASKS]) == 2
    assert "none has a score" in capsys.readouterr().err
    assert main(["compare", *profiles, "-o", profiles[1]]) == 2
    assert "is an input" in capsys.readouterr().err


def test_rollout_files_are_taken_as_they_are_and_their_prompts_shown(tmp_path, capsys):
    files = [
        write(
            tmp_path / f"{step}.jsonl", [verl_rollout(f"What is {n} + 2?", n, n * step, step) for n in (0, 1)]
        )
        for step in (0, 1)
    ]
    assert main(["compare", *files]) == 0
    printed = capsys.readouterr().out
    assert ("1 improved" in printed, "What is 1 + 2?" in printed, "prompt-" in printed) == (True, True, False)
