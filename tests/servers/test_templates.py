"""The servers that `init` writes, between `collect` and a stand-in model."""

import json
from pathlib import Path

import httpx
import pytest

from rollscope.cli import main
from tests.servers.harness import read_jsonl
from tests.servers.remote import Remote

OUTPUT = Path("rollouts.jsonl")
TOOL = {"name": "add", "parameters": {"type": "object"}}


def reply(finish_reason="stop", **message):
    usage = {"prompt_tokens": 10, "completion_tokens": 2}
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def calling(name, arguments):
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
    return reply("tool_calls", content=None, tool_calls=[call])


def up(project, folder, model, *overrides):
    arguments = f"{folder}/config.yaml", f"policy_base_url={model.url}/v1", *overrides
    project.when_ready(project.start("servers", "up", *arguments))


@pytest.mark.heavy
def test_the_agent_keeps_tools_and_reasoning_and_scores_no_failure(project):
    replies = {
        "thinks": reply(content="Answer: B", reasoning_content="Answer: A, or not"),
        "calls": calling("add", "{}"),
        "aborted": reply("abort", content="Answer: B"),
        "error": (200, {"error": {"message": "out of memory"}}),
        "busy": (429, b"slow down", {"Retry-After": "7"}),
    }
    history = [
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "old", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "old", "output": "3"},
    ]
    tasks = {
        name: {
            "responses_create_params": {
                "input": [{"role": "user", "content": name}, *history],
                "tools": [{"type": "function", **TOOL}],
            },
            "expected_answer": "B",
        }
        for name in replies
    }
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, tasks.values())))
    main(["servers", "init", "quiz"])
    with Remote(lambda request: replies[request.body["messages"][0]["content"]]) as model:
        up(project, "quiz", model)
        assert main(["collect", "tasks.jsonl", "--retries", "0", "--concurrency", "1"]) == 1
        busy = httpx.post(
            project.record()["instances"][0]["url"] + "/run", json=tasks["busy"], trust_env=False
        )
    assert (busy.status_code, busy.headers["retry-after"]) == (429, "7")

    sent = model.requests[0].body
    assert sent["tools"] == [{"type": "function", "function": TOOL}]
    assert [message["role"] for message in sent["messages"]] == ["user", "assistant", "tool"]
    assert sent["messages"][1]["tool_calls"][0]["id"] == sent["messages"][2]["tool_call_id"] == "old"

    thinks, calls, aborted, error, _ = rows = read_jsonl(OUTPUT)
    assert [row["reward"] for row in rows] == [1, 0, None, None, None]
    assert thinks["response"]["output"][0]["summary"][0]["text"] == "Answer: A, or not"
    assert [(item["type"], item["name"]) for item in calls["response"]["output"]] == [
        ("function_call", "add")
    ]
    assert "finish_reason abort" in aborted["error"]
    assert "out of memory" in error["error"]


@pytest.mark.heavy
def test_a_model_that_bisects_wins_every_game_and_no_other_model_joins_its_file(project, capsys):
    mistakes = [("verify", "{}"), ("guess", "{"), ("guess", '{"number": "four"}')]

    def bisect(request):
        told = [json.loads(each["content"]) for each in request.body["messages"] if each["role"] == "tool"]
        if len(told) < len(mistakes):
            return calling(*mistakes[len(told)])
        hints = [each["secret_is"] for each in told[len(mistakes) :]]
        if "found" in hints:
            return reply(content="Found it.")
        number = 4 + sum(
            step if hint == "higher" else -step for step, hint in zip((2, 1), hints, strict=False)
        )
        return calling("guess", json.dumps({"number": number}))

    assert main(["servers", "init", "game", "--template", "resources"]) == 0
    assert main(["servers", "test", "game"]) == 0
    assert "warning" not in capsys.readouterr().err
    command = ["collect", "game/data/example.jsonl", "--num-repeats"]
    with Remote(bisect) as model:
        up(project, "game", model, "policy_model_name=small")
        assert main([*command, "4"]) == 0
        main(["servers", "down"])
        collected, asked = OUTPUT.read_text(), len(model.requests)
        up(project, "game", model, "policy_model_name=large")
        assert main([*command, "5"]) == 2
    assert "the model 'small', and the configured one is now 'large'" in capsys.readouterr().err
    assert (OUTPUT.read_text(), len(model.requests)) == (collected, asked)

    rows = read_jsonl(OUTPUT)
    assert [row["reward"] for row in rows] == [1] * 20
    assert {(row["secret"], row["guesses"]) for row in rows} == {(4, 1), (6, 2), (1, 3), (3, 3), (7, 3)}
    assert all(row["response"]["usage"]["input_tokens"] == 10 * (row["guesses"] + 4) for row in rows)
