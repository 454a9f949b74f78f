import json
import os
import signal
import subprocess
import sys

import pytest

from rollscope.cli import main
from rollscope.core.host.delivery import Delivery
from rollscope.core.logger import RunInfo
from rollscope.core.records import Record
from rollscope.loggers import read_jsonl
from rollscope.loggers.folder import loggers_in
from tests.datasets.files import EXAMPLE_ROLLOUTS, EXAMPLE_TASKS, jsonl, read, rollout, write
from tests.readback import read_tensorboard, read_wandb, read_wandb_runs

EXAMPLE = ["profile", EXAMPLE_ROLLOUTS, "--tasks", EXAMPLE_TASKS]


def test_the_example_in_words(capsys):
    assert main([*EXAMPLE, "--k", "1,4", "--k", "6", "--by", "level"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "18 tasks, 108 rollouts, 2 unscored"
    assert "mixed 12 66.7%" in lines
    assert any(line.startswith("pass@6") and "2 tasks with too few rollouts" in line for line in lines)
    assert any(line.startswith("hard 6 36 0.139") for line in lines)


def test_json_is_alone_on_standard_output(tmp_path, capsys):
    path = write(tmp_path / "r.jsonl", [rollout(0, -1), rollout(0, 0), rollout(0, None), "oops"])
    assert main(["profile", path, "--json", "--pass-threshold", "-0.5", "-o", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr()
    counts = {"tasks": 1, "rollouts": 3, "unscored": 1, "orphans": 0, "tasks_without_rollouts": 0}
    assert {**counts, "bad_lines": 1, "pass@1": 0.5}.items() <= json.loads(printed.out).items()
    assert "r.jsonl:4: not a JSON object" in printed.err


def test_filters_choose_the_subset_or_else_the_output(tmp_path):
    output, subset = str(tmp_path / "output"), str(tmp_path / "subset")
    band = ["--min-pass-rate", "0.3", "--max-pass-rate", "0.7"]
    assert main([*EXAMPLE, "--output", output, "--subset", subset, *band]) == 0
    rows = zip(read(EXAMPLE_TASKS), read(output), strict=True)
    assert read(subset) == [task for task, row in rows if 0.3 <= row["avg_reward"] <= 0.7] != []
    assert main([*EXAMPLE, "--output", output, "--only", "always_fails,too_few"]) == 0
    assert [row["verdict"] for row in read(output)] == ["always_fails"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--k 0", "--k '0'"),
        ("--k 1,x", "--k 'x'"),
        ("--pass-threshold nan", "--pass-threshold nan"),
        ("--only mixd -o out", "--only 'mixd'"),
        ("--min-pass-rate 20 -o out", "--min-pass-rate 20"),
        ("--min-pass-rate 0.8 --max-pass-rate 0.2 -o out", "above the highest"),
        ("--only mixed", "add --subset or --output"),
        ("--subset out", "add --tasks"),
        ("--transcripts 2", "add --logdir"),
        ("--output r", "is an input"),
        ("--output .", "is a folder"),
        ("--output r/out", "Cannot write"),
        ("--output out.csv", "writes .jsonl"),
        ("--follow --tasks -", "not standard input"),
        ("--logdir r", "It is a file"),
        ("--strict -o out", "r:2: "),
        ("--reward-key score", "Keys found: _ng_task_index, reward"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [rollout(0, 1), "oops"]
    write(tmp_path / "r", rows)
    assert main(["profile", "r", *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"r": jsonl(rows)}


def test_a_files_text_cannot_steer_the_terminal(tmp_path, capsys):
    rows = [rollout(0, 1, agent_ref={"name": name}) for name in ("[red]a[/b]", "\x1b[2Jb")]
    assert main(["profile", write(tmp_path / "r", [*rows, "\x1b[2J"])]) == 0
    assert main(["profile", write(tmp_path / "r", [{"\x1b[2J": 1}])]) == 2
    printed = "".join(capsys.readouterr())
    assert "[red]a[/b]" in printed
    assert "\x1b" not in printed


@pytest.mark.heavy
def test_logdir_on_a_new_folder(tmp_path):
    assert main([*EXAMPLE, "--logdir", str(tmp_path / "new")]) == 0
    for run in read_tensorboard(tmp_path / "new" / "tensorboard"), read_wandb(tmp_path / "new"):
        assert len(run.tables["profile/per_task"][0][1].rows) == 18
        assert "A shop" not in repr(run)


def test_k_leaves_the_subset_of_graded_rewards_as_it_is(tmp_path, capsys):
    tasks = write(tmp_path / "t", [{"n": 0}, {"n": 1}])
    command = ["profile", str(tmp_path / "r"), "--tasks", tasks, "--k", "4", "--subset", str(tmp_path / "s")]
    for rewards, kept in ([0.2, 0.6] * 2, [{"n": 0}]), ([0.2] * 4, []):
        write(tmp_path / "r", [*(rollout(0, x) for x in rewards), *[rollout(1, 0.5)] * 4])
        assert (main(command), read(tmp_path / "s")) == (0, kept)
        assert ("is empty. No task is mixed" in capsys.readouterr().err) == (not kept)


def two_steps():
    return [[rollout(0, reward, step=step) for reward in (1, step > 5)] for step in (5, 10)]


def test_logdir_gives_curves_for_steps(tmp_path):
    first, second = two_steps()
    assert main(["profile", write(tmp_path / "r", second + first), "--logdir", str(tmp_path / "new")]) == 0
    for run in read_tensorboard(tmp_path / "new" / "tensorboard"), read_wandb(tmp_path / "new"):
        assert run.scalars["profile/pass@1"] == [(5, 0.5), (10, 1)]
        assert run.scalars["profile/progress/newly_solved"] == [(5, 0), (10, 1)]
        assert len(run.tables["profile/per_task"][0][1].rows) == 2


@pytest.mark.slow
def test_follow_keeps_up_with_a_folder_until_interrupted(tmp_path):
    (folder := tmp_path / "steps").mkdir()
    command = ["profile", folder, "--follow", "--json", "--logdir", tmp_path / "log", "-o", tmp_path / "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "rollscope", *command], **pipes) as process:
        try:
            assert any(line.startswith("Following") for line in process.stderr)
            for number, rows in enumerate(two_steps()):
                write(folder / f"{number}.jsonl", rows)
            assert any(line.startswith("step 5: rollouts 2, reward/mean 0.5") for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert json.loads(process.communicate(timeout=60)[0])["rollouts"] == 4
        finally:
            process.kill()
    records = read_jsonl(tmp_path / "log" / "metrics.jsonl")
    assert [(r.step, r.scalars["profile/pass@1"]) for r in records if "profile/pass@1" in r.scalars] == [
        (5, 0.5),
        (10, 1),
    ]
    assert (process.returncode, len(read(tmp_path / "out"))) == (0, 2)


def test_logdir_on_a_training_run_adds_runs_beside_it_even_while_it_trains(tmp_path):
    with Delivery(loggers_in(tmp_path), RunInfo(id="training")) as training:
        training.send(Record(100, {"episode/return": 5.0}))
        assert main([*EXAMPLE, "--logdir", str(tmp_path)]) == 0
    assert main([*EXAMPLE, "--logdir", str(tmp_path)]) == 0
    assert read_tensorboard(tmp_path / "tensorboard").scalars == {"episode/return": [(100, 5)]}
    for name in ("profile", "profile-2"):
        assert read_tensorboard(tmp_path / "tensorboard" / name).values("profile/tasks") == [18]
    runs = read_wandb_runs(tmp_path)
    assert runs.pop("training").values("episode/return") == [5]
    assert [run.values("profile/tasks") for run in runs.values()] == [[18], [18]]


def test_from_a_pipe_with_a_progress_bar_and_without_jax(tmp_path):
    script = """if True:
        import sys
        from rollscope.cli import main
        import rollscope.cli.view, rollscope.viewer.server
        out = sys.argv[1]
        assert main(["profile", "-", "-o", out]) == main(["stats", out]) == main(["compare", out, out]) == 0
        assert not {"jax", "wandb", "tensorboardX"} & set(sys.modules)
    """
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "out"],
        input=jsonl(read(EXAMPLE_ROLLOUTS)),
        env={**os.environ, "TTY_COMPATIBLE": "1", "TERM": "xterm"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert "108 rollouts" in done.stdout
    assert "Reading" in done.stderr
