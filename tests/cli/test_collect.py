import json
import socket
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from rollscope.cli import main
from tests.servers.harness import eventually, read_jsonl
from tests.servers.remote import Remote

OUTPUT = Path("rollouts.jsonl")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tasks({"n": n} for n in range(4))


def write_tasks(rows):
    Path("tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def score(request):
    return 200, {"reward": request.body["n"]}


def collect(agent, *options):
    return main(["collect", "tasks.jsonl", "--agent", agent.url, *map(str, options)])


def keys():
    return sorted((row["_ng_task_index"], row["_ng_rollout_index"]) for row in read_jsonl(OUTPUT))


def every(tasks, repeats):
    return [(task, repeat) for task in range(tasks) for repeat in range(repeats)]


def test_a_larger_plan_adds_only_what_is_missing():
    with Remote(score) as agent:
        assert collect(agent, "--limit", 2, "--num-repeats", 2) == 0
        assert keys() == every(2, 2)
        OUTPUT.write_text(OUTPUT.read_text().rstrip())
        assert collect(agent, "--num-repeats", 3) == 0
        assert collect(agent, "--limit", 1) == 0
    assert keys() == every(4, 3)
    assert [request.path for request in agent.requests] == ["/run"] * 12
    assert all(row["reward"] == row["n"] == row["_ng_task_index"] for row in read_jsonl(OUTPUT))


def test_killed_halfway_and_run_again_has_each_rollout_once(capsys):
    permits = threading.Semaphore(10)

    def stall_halfway(request):
        permits.acquire()
        return score(request)

    with Remote(stall_halfway) as agent:
        command = ["collect", "tasks.jsonl", "--agent", agent.url, "--num-repeats", "5", "--concurrency", "3"]
        with subprocess.Popen([sys.executable, "-m", "rollscope", *command]) as process:
            try:
                eventually(lambda: len(agent.requests) == 13 and OUTPUT.read_text().count("\n") == 10)
                assert main(command) == 2
                assert "Another run is writing" in capsys.readouterr().err
            finally:
                process.kill()
        assert len(agent.requests) == 13  # ten answered, and no more than three in flight
        first_half = OUTPUT.read_text()
        OUTPUT.write_text(first_half + first_half[:30])  # as if killed in mid-write
        permits.release(100)
        assert main(command) == 0
    assert keys() == every(4, 5)
    assert OUTPUT.read_text().startswith(first_half)
    assert len(agent.requests) == 23


def test_failures_are_unscored_and_tried_again_by_the_next_run(capsys):
    write_tasks({"n": n} for n in range(6))
    attempts = Counter()

    def unreliable(request):
        attempts[n := request.body["n"]] += 1
        return {
            0: (503, {}) if attempts[n] == 1 else score(request),
            1: (500, b"out of memory"),
            2: (422, b"bad task"),
            3: (200, b"<html>"),
            4: (200, {"reward": 0, "error": "the judge failed"}),
            5: (200, b'{"reward": NaN}'),
        }[n]

    with Remote(unreliable) as agent:
        assert collect(agent, "--retries", 1) == 1
    assert attempts == {0: 2, 1: 2, 2: 1, 3: 1, 4: 1, 5: 1}
    errors = {row["n"]: row["error"] for row in read_jsonl(OUTPUT) if row["reward"] is None}
    assert errors == {
        1: "HTTP 500: out of memory",
        2: "HTTP 422: bad task",
        3: "the answer is not a rollout as a JSON object: <html>",
        4: "the judge failed",
    }
    assert "4 failed" in capsys.readouterr().err
    assert main(["profile", str(OUTPUT), "--tasks", "tasks.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["unscored"] == 5

    with Remote(score) as agent:
        assert collect(agent, "--limit", 2) == 0
        assert keys() == every(6, 1)
        assert collect(agent) == 0
    assert sorted(request.body["n"] for request in agent.requests) == [1, 2, 3, 4]
    assert keys() == every(6, 1)


def test_gyms_failures_are_unscored_and_tried_again_unless_terminal(capsys):
    flags = [
        {},
        {"_ng_failure_class": "judge_failed", "_ng_failure_judge_error": "no quota"},
        {"_ng_failure_class": "skipped", "_ng_failure_terminal": True},
        {"_ng_no_persist": True},
    ]
    with Remote(lambda request: (200, {"reward": 0} | flags[request.body["n"]])) as agent:
        assert collect(agent) == 1
    outcomes = {row["n"]: (row["reward"], row.get("error")) for row in read_jsonl(OUTPUT)}
    assert outcomes == {0: (0, None), 1: (None, "judge_failed: no quota"), 2: (None, "skipped")}
    assert "3 failed" in capsys.readouterr().err

    with Remote(score) as agent:
        assert collect(agent) == 0
    assert sorted(request.body["n"] for request in agent.requests) == [1, 3]
    assert {row["n"]: row["reward"] for row in read_jsonl(OUTPUT)} == {0: 0, 1: 1, 2: None, 3: 3}
    assert "1 failed for good" in capsys.readouterr().err


def test_a_failure_that_was_stored_with_a_score_is_collected_again():
    OUTPUT.write_text('{"_ng_task_index": 1, "_ng_rollout_index": 0, "reward": 0, "_ng_no_persist": true}\n')
    with Remote(score) as agent:
        assert collect(agent) == 0
    assert sorted(row["reward"] for row in read_jsonl(OUTPUT)) == [0, 1, 2, 3]


def test_a_tasks_old_failure_is_not_taken_for_a_new_one():
    write_tasks([{"n": 1, "_ng_rollout_index": 0, "reward": 0, "_ng_failure_class": "judge_failed"}])
    with Remote(lambda request: (200, request.body | {"reward": 1})) as agent:
        assert collect(agent) == 0
    assert [row["reward"] for row in read_jsonl(OUTPUT)] == [1]


def replying_as(model_of):
    return Remote(lambda request: (200, {"reward": 1, "response": {"model": model_of(request.body)}}))


def test_a_reply_from_another_model_leaves_the_file_as_it_was(capsys):
    with replying_as(lambda _: "small") as agent:
        assert collect(agent, "--limit", 1) == 0
        assert collect(agent, "--limit", 2) == 0
    with Remote(lambda _: (422, b"no")) as agent:
        assert collect(agent, "--limit", 3) == 1
    before = OUTPUT.read_text()
    with replying_as(lambda _: "large") as agent:
        assert collect(agent) == 2
    assert "the model 'small', and the one that replies is now 'large'" in capsys.readouterr().err
    assert OUTPUT.read_text() == before


def test_tasks_may_choose_their_models(capsys):
    write_tasks({"responses_create_params": {"model": name}} for name in "ab")
    with replying_as(lambda task: task["responses_create_params"]["model"]) as agent:
        assert collect(agent, "--limit", 1) == 0
        assert collect(agent) == 0
    assert "warning" not in capsys.readouterr().err


def test_a_model_that_changes_within_a_run_is_named(capsys):
    with replying_as(lambda task: "small" if task["n"] < 2 else "large") as agent:
        assert collect(agent) == 0
    assert "mixes the models 'large' and 'small'" in capsys.readouterr().err


def test_a_gzip_output_is_refused(capsys):
    with Remote(score) as agent:
        assert collect(agent, "--output", "rollouts.jsonl.gz") == 2
    assert "cannot be resumed" in capsys.readouterr().err


def test_a_slow_agent_times_out():
    release = threading.Event()
    with Remote(lambda request: release.wait() and score(request)) as agent:
        assert collect(agent, "--timeout", 0.2, "--retries", 0) == 1
        release.set()
    assert {(row["reward"], row["error"]) for row in read_jsonl(OUTPUT)} == {(None, "no answer within 0.2 s")}


def test_an_unreachable_agent_ends_the_run_and_its_password_is_not_shown(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://me:open-sesame@127.0.0.1:{closed.getsockname()[1]}"
        assert main(["collect", "tasks.jsonl", "--agent", url, "--retries", "0", "--concurrency", "1"]) == 1
    shown = capsys.readouterr().err
    assert "3 remain, as the agent is unreachable" in shown
    assert "cannot connect" in OUTPUT.read_text()
    assert "open-sesame" not in shown + OUTPUT.read_text()


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ([{"n": 5}, {"n": 5}, {"n": 7}], [(0, 0), (0, 1), (1, 0)]),
        ([{"n": 5, "_ng_task_index": 12}, {"n": 7, "_ng_task_index": "10"}], [(10, 0), (12, 0)]),
        ([{"n": 5, "a": 1}, {"a": 1, "n": 5}, {"n": 7}], [(0, 0), (1, 0), (2, 0)]),
    ],
)
def test_profile_joins_each_rollout_to_its_task(tasks, expected):
    write_tasks(tasks)
    with Remote(score) as agent:
        assert collect(agent) == 0
    assert keys() == expected
    assert main(["profile", str(OUTPUT), "--tasks", "tasks.jsonl", "--output", "profile.jsonl"]) == 0
    assert {(row["n"], row["avg_reward"]) for row in read_jsonl(Path("profile.jsonl"))} == {(5, 5), (7, 7)}


@pytest.mark.parametrize(
    ("existing", "message"),
    [
        ("my notes", "rollouts.jsonl:1: not a JSON object"),
        ('{"n": 1}\n', "not a rollout that collect wrote"),
        ('{"_ng_task_index": 0, "_ng_rollout_index": 0, "_task_digest": "0"}\n', "task file has changed"),
    ],
)
def test_an_output_that_is_not_this_runs_is_left_alone(capsys, existing, message):
    OUTPUT.write_text(existing)
    with Remote(score) as agent:
        assert collect(agent) == 2
    assert message in capsys.readouterr().err
    assert (OUTPUT.read_text(), agent.requests) == (existing, [])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('{"n": 1}\n{"n": ', [], "tasks.jsonl:2: the JSON is cut off"),
        ("\n", [], "has no tasks"),
        ('{"_ng_task_index": 1, "n": 1}\n{"n": 2}', [], "belongs to another task, on line 1"),
        ('{"n": 1}', ["--output", "tasks.jsonl"], "is the task file"),
        ('{"n": 1}', ["--agent", "quiz_agent"], "no servers are ready"),
        ('{"n": 1}', ["--agent", "localhost:8000"], "a URL such as http://"),
        ('{"n": 1}', ["--num-repeats", "0"], "num-repeats"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(capsys, text, options, message):
    Path("tasks.jsonl").write_text(text)
    assert main(["collect", "tasks.jsonl", *options]) == 2
    assert message in capsys.readouterr().err
    assert not OUTPUT.exists()
