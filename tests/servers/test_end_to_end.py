import json
from collections import defaultdict
from statistics import mean

import psutil
import pytest

from rollscope.cli import main
from tests.readback import read_tensorboard, read_wandb
from tests.servers.harness import is_running, read_jsonl
from tests.servers.remote import Remote

TASKS = "my quiz/data/example.jsonl"


@pytest.mark.heavy
def test_from_nothing_to_a_profile_in_tensorboard(project):
    assert project.run("servers", "init", "my quiz")[0] == 0
    launcher = project.start("servers", "up", "my quiz/config.yaml")
    assert project.run("servers", "status", "--wait", 80)[0] == 0
    pids = [instance["pid"] for instance in project.record()["instances"]]
    assert project.run("collect", TASKS, "--agent", "my_quiz_agent", "--num-repeats", 8)[0] == 0
    assert project.run("profile", "rollouts.jsonl", "--tasks", TASKS, "--logdir", "run")[0] == 0
    assert project.run("servers", "down")[0] == 0
    assert project.finish(launcher)[0] == 0
    assert not any(map(is_running, pids))

    rewards = defaultdict(list)
    for row in read_jsonl(project.root / "rollouts.jsonl"):
        rewards[row["_ng_task_index"]].append(row["reward"])
    assert {task: len(each) for task, each in rewards.items()} == dict.fromkeys(range(5), 8)
    run = read_tensorboard(project.root / "run/tensorboard")
    assert run.values("profile/rollouts") == [40]
    assert run.values("profile/reward/mean") == [pytest.approx(mean(map(mean, rewards.values())))]
    ((_, table),) = run.tables["profile/per_task"]
    tasks = [dict(zip(table.columns, row, strict=True)) for row in table.rows]
    means = {task: mean(each) for task, each in rewards.items()}
    assert {int(task["task"]): float(task["mean"]) for task in tasks} == means


@pytest.mark.heavy
def test_a_key_reaches_the_endpoint_and_nothing_else(project, capsys):
    key = "sk-typed-on-the-command-line"

    def model(request):
        if "cube" in request.body["messages"][0]["content"]:
            return 401, {"error": f"bad key {request.headers['authorization']}"}
        return 200, {"choices": [{"message": {"content": "Answer: B"}, "finish_reason": "stop"}]}

    main(["servers", "init", "my quiz"])
    app = project.root / "my quiz/app.py"
    app.write_text(app.read_text().replace("    uvicorn.run(", "    print(config)\n    uvicorn.run("))
    with Remote(model) as endpoint:
        overrides = f"policy_base_url={endpoint.url}/v1", f"policy_api_key={key}", "policy_model_name=m"
        launcher = project.when_ready(project.start("servers", "up", "my quiz/config.yaml", *overrides))
        family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
        assert key not in json.dumps([process.cmdline() for process in family])
        assert main(["collect", TASKS, "--agent", "my_quiz_random_guesser"]) == 2
        assert main(["collect", TASKS]) == 1
    sent = {(each.path, each.headers["authorization"], each.body["model"]) for each in endpoint.requests}
    assert sent == {("/v1/chat/completions", f"Bearer {key}", "m")}
    rewards = {row["_ng_task_index"]: row["reward"] for row in read_jsonl(project.root / "rollouts.jsonl")}
    assert rewards == {0: 1, 1: 1, 2: 0, 3: None, 4: 0}

    project.variables["POLICY_API_KEY"] = key
    status, profiled = project.run("profile", "rollouts.jsonl", "--tasks", TASKS, "--logdir", "run")
    assert status == 0
    assert key not in json.dumps(read_wandb(project.root / "run").config)
    assert "'api_key': '***'" in (project.root / ".rollscope/logs/my_quiz_agent.log").read_text()
    assert "bad key Bearer ***" in (project.root / "rollouts.jsonl").read_text()
    assert not [
        file for file in project.root.rglob("*") if file.is_file() and key.encode() in file.read_bytes()
    ]
    launcher.terminate()
    assert key not in project.finish(launcher)[1] + profiled + "".join(capsys.readouterr())
