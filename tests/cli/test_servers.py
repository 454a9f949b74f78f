import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rollscope.cli import main

COMMANDS = [f"servers {name}" for name in ("init", "up", "status", "down", "test", "validate")]
COMMANDS += ["servers", "collect", "config", "version"]


@pytest.fixture(autouse=True)
def quiz(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["servers", "init", "quiz"]) == 0


def replace_in(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new, 1))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(capsys, command):
    assert main([*command.split(), "--help"]) == 0
    assert f"Example: rollscope {command}" in capsys.readouterr().out


def test_without_the_extra_each_command_says_what_to_install():
    commands = ["servers init x", "servers up x", "servers status", "servers down", "servers test quiz"]
    commands += ["servers validate quiz", "collect x", "config x"]
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["httpx", "omegaconf", "starlette", "uv", "uvicorn", "setproctitle"]))
from rollscope.cli import main
assert {{main(command.split()) for command in {commands}}} == {{2}}
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stderr.count('pip install ".[servers]"') == len(commands)


def test_jax_is_not_imported():
    modules = ", ".join(f"rollscope.servers.{name}" for name in ("launcher", "collector", "checks", "state"))
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'jax' not in sys.modules"], check=True
    )


def test_init_refuses_an_existing_folder(capsys):
    Path("quiz/app.py").write_text("mine")
    assert main(["servers", "init", "quiz"]) == 2
    assert "already exists" in capsys.readouterr().err
    assert Path("quiz/app.py").read_text() == "mine"


@pytest.mark.parametrize("name", ["2024", "null", "a: #b", "v1.2", "café", "resources_servers/nested"])
def test_any_folder_name_gives_a_valid_server(name):
    assert main(["servers", "init", name]) == 0
    assert main(["config", f"{name}/config.yaml", "quiz/config.yaml"]) == 0
    assert main(["servers", "validate", name]) == 0


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("example.jsonl", "Is 91", "Is ninety one", "Average of 'Json-dumped number of words"),
        ("example.jsonl", '"B"}', '"B"', "example.jsonl:1: the JSON is cut off"),
        ("example.jsonl", "responses_create_params", "params", "example.jsonl:1: responses_create_params"),
        ("example.jsonl", '"B"}', '"B", "level": 3}', "'level' is missing"),
        ("example.jsonl", "\n", '\n{"responses_create_params": {}}\n', "should have 5 rows, and has 6"),
        ("example_metrics.json", 'examples": 5', 'examples": 4', "is 4, but the data gives 5"),
        ("example_metrics.json", "{", '{"old": {"unique_count": 1},', "'old' is not in the data"),
        ("example_metrics.json", "{", "", "not valid JSON"),
        ("example_rollouts.jsonl", '"reward"', '"score"', "example_rollouts.jsonl:1: reward must be"),
    ],
)
def test_validate_reads_the_data(capsys, file, old, new, message):
    replace_in(f"quiz/data/{file}", old, new)
    assert main(["servers", "validate", "quiz"]) == 1
    assert message in capsys.readouterr().err


def test_validate_checks_the_folder_rules(capsys):
    Path("quiz/README.md").unlink()
    Path("quiz/data/example_metrics.json").rename("quiz/data/example_metrics_conflict.json")
    assert main(["servers", "validate", "quiz"]) == 1
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("no README", "left from a conflict", "metrics.json: No such file"))


def test_validate_allows_dataset_configuration_and_medians():
    file = Path("quiz/data/example_metrics.json")
    metrics = json.loads(file.read_text())
    metrics["Number of turns"]["Median"] = 1.0
    file.write_text(json.dumps({"name": "example", "source": {"kind": "local"}, **metrics}))
    assert main(["servers", "validate", "--all"]) == 0


@pytest.mark.heavy
def test_all_ends_with_a_table_of_every_outcome(capsys):
    for name in ("broken", "untested", "empty"):
        shutil.copytree("quiz", f"resources_servers/{name}")
    replace_in("resources_servers/broken/app.py", "letters[-1]", "letters[0]")
    shutil.rmtree("resources_servers/untested/tests")
    Path("resources_servers/untested/data/example.jsonl").write_text("placeholder\n" * 4)
    Path("resources_servers/empty/tests/test_app.py").write_text("")
    assert main(["servers", "test", "--all"]) == 1
    shown = capsys.readouterr()
    assert [" ".join(line.split()) for line in shown.out.splitlines()] == [
        "folder result",
        "quiz passed",
        "resources_servers/broken failed",
        "resources_servers/empty missing tests",
        "resources_servers/untested missing tests, bad data",
        "1 passed, 1 failed, 2 missing tests, 1 bad data",
    ]
    assert "test_the_last_answer_is_scored" in shown.err


def test_tests_that_hang_are_stopped(capsys):
    Path("quiz/tests/test_app.py").write_text("import time; time.sleep(600)")
    assert main(["servers", "test", "quiz", "--timeout", "0.5"]) == 1
    assert "ran past the --timeout" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "or use --all"), (["absent"], "not a folder"), (["--all", "quiz/data"], "found no server")],
)
def test_nothing_to_test_is_an_error(capsys, arguments, message):
    assert main(["servers", "test", *arguments]) == 2
    assert message in capsys.readouterr().err
