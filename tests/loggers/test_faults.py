"""Faults that need a process of their own, on the real clients."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from rollscope.loggers import WandbLogger, read_jsonl
from tests.loggers.wandb_server import WandbServer
from tests.readback import mlflow_uri, read_mlflow_runs, read_tensorboard, read_wandb, read_wandb_runs

pytestmark = pytest.mark.slow

OPENING = """
import os, sys, time
from rollscope.core.host.delivery import Delivery
from rollscope.core.records import Record
from rollscope.loggers import *
from rollscope.loggers.folder import loggers_in

def send(steps):
    for step in steps:
        delivery.send(Record(step, {"x": float(step)}))
"""

TWO_HALVES = """
settings = {"init_timeout": 3, "finish_timeout": float(os.environ["FINISH_SECONDS"])}
loggers = [WandbLogger(project="p", dir=".", settings=settings), JsonlLogger("metrics.jsonl")]
with Delivery(loggers, RunInfo()) as delivery:
    send(range(25))
    delivery.flush()
    print("halfway", flush=True)
    input()
    if "WITH_TABLE" in os.environ:
        delivery.send(Record(25, tables={"table": Table(("a",), ((1,),))}))
    send(range(25, 50))
"""


@pytest.fixture
def launch(tmp_path):
    processes = []

    def launch(script, **environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        inherited = {key: value for key, value in os.environ.items() if key != "WANDB_SERVICE"}
        environment = {**inherited, "NETRC": str(tmp_path / "netrc"), **environment}
        command = [sys.executable, "-c", OPENING + script]
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes))
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()


@pytest.fixture
def run_online(launch, tmp_path):
    def run(server, halfway=lambda process: None, finish_seconds=3, key="k" * 40, **environment):
        environment |= {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url}
        environment |= {"WANDB_API_KEY": key} if key else {}
        process = launch(TWO_HALVES, FINISH_SECONDS=str(finish_seconds), **environment)
        try:
            assert process.stdout.readline() == "halfway\n", process.stderr.read()
            halfway(process)
            _, shown = process.communicate("\n", timeout=90)
        finally:
            server.stop()
        assert process.returncode == 0, shown
        assert [record.step for record in read_jsonl(tmp_path / "metrics.jsonl") if record.scalars] == [
            *range(50)
        ]
        return shown

    return run


def test_wandb_delivers_every_row_after_500_and_429(run_online):
    server = WandbServer(statuses=[500, 429])
    run_online(server, finish_seconds=60, WANDB_X_FILE_STREAM_RETRY_WAIT_MAX_SECONDS="2")
    assert not server.statuses
    assert [row["env_step"] for row in server.rows] == [*range(50)]


def test_wandb_waits_out_a_rate_limit_at_the_end(launch):
    server = WandbServer(statuses=[429])
    script = """
import wandb
logger, init = WandbLogger(project="p", dir="."), wandb.init
wandb.init = lambda **arguments: print((run := init(**arguments)).settings.finish_timeout) or run
with Delivery([logger], RunInfo()) as delivery:
    send(range(50))
"""
    try:
        process = launch(script, WANDB_X_FILE_STREAM_RETRY_WAIT_MAX_SECONDS="2", **server.environment)
        patience, shown = process.communicate(timeout=150)
    finally:
        server.stop()
    assert (server.statuses, [row["env_step"] for row in server.rows]) == ([], [*range(50)]), shown
    assert 75 < float(patience) < WandbLogger.patience  # wandb's longest pause, which is shortened here


TRIAL = """
import wandb
from rollscope.core.records import SUMMARY_RUN

def trial():
    if os.environ["OWN_INIT"]:
        wandb.init()
    with Delivery([WandbLogger()], RunInfo({"lr": 9, "gamma": 0.9})) as delivery:
        for step in range(5):
            for run in (0, 1, 2, SUMMARY_RUN):
                delivery.send(Record(step, {"episode/return/mean": 10.0 * run + step}, run=run, num_runs=3))
    if os.environ["OWN_INIT"]:
        wandb.log({"later": 1})

wandb.agent("e/p/sweep", trial, count=2)
"""


@pytest.mark.parametrize("own_init", ["", "yes"])
def test_a_sweep_agents_trials_lose_no_record(launch, tmp_path, own_init):
    server = WandbServer(trials={"first": {"lr": 0.1}, "second": {"lr": 0.2}})
    try:
        process = launch(TRIAL, OWN_INIT=own_init, WANDB_DIR=str(tmp_path), **server.environment)
        shown = process.communicate(timeout=120)[1]
    finally:
        server.stop()
    assert len(server.rows) == 2 * (20 + bool(own_init)), shown
    runs = read_wandb_runs(tmp_path)
    assert {name: (run.config["lr"], run.config["gamma"]) for name, run in runs.items()} == {
        "first": (0.1, 0.9),
        "second": (0.2, 0.9),
    }
    for name, run in runs.items():
        assert run.values("seed_2/episode/return/mean") == [20, 21, 22, 23, 24]
        assert server.summaries[name]["episode/return/mean"] == -6


@pytest.mark.parametrize("seeds", [False, True])
def test_the_workspace_is_saved_with_the_return_first(launch, seeds):
    server = WandbServer()
    try:
        script = f"wandb_workspace('e', 'p', seeds={seeds}).save()"
        shown = launch(script, **server.environment).communicate(timeout=60)[1]
    finally:
        server.stop()
    assert "View saved" in shown, shown
    (view,) = server.views
    charts = [panel["config"] for panel in view["section"]["panelBankConfig"]["sections"][0]["panels"]]
    assert (charts[0]["metrics"], charts[0]["xAxis"]) == (["episode/return/mean"], "env_step")
    assert charts[0].get("groupArea") == ("minmax" if seeds else None)
    assert ("jobType" in str(view["section"]["runSets"])) == seeds


def test_wandb_keeps_rows_on_disk_after_400(run_online, tmp_path):
    shown = run_online(WandbServer(statuses=[400]), finish_seconds=20)
    assert read_wandb(tmp_path).steps("x") == [*range(50)]
    assert shown.count("wandb sync") == 1, shown


@pytest.mark.parametrize("fault", ["no login", "gone", 401, 500])
def test_wandb_goes_offline_when_it_cannot_start_online(run_online, tmp_path, fault):
    server = WandbServer(api_status=fault if isinstance(fault, int) else 200)
    if fault == "gone":
        server.stop()
    shown = run_online(server, key="" if fault == "no login" else "k" * 40)
    assert shown.count("wandb sync") == 1, shown
    assert read_wandb(tmp_path).steps("x") == [*range(50)]
    assert any(tmp_path.glob("wandb/offline-run-*"))


@pytest.mark.parametrize("is_for_this_server", [True, False])
def test_wandb_takes_a_saved_login_for_its_server(run_online, tmp_path, is_for_this_server):
    server = WandbServer()
    host = server.url.removeprefix("http://") if is_for_this_server else "127.0.0.1:9"
    (tmp_path / "netrc").write_text(f"machine {host}\n  login user\n  password {'k' * 40}\n")
    shown = run_online(server, key="", finish_seconds=20)
    assert ("not logged in" in shown) != is_for_this_server
    assert len(server.rows) == (50 if is_for_this_server else 0)


def test_wandb_server_gone_from_mid_run_to_finish(run_online, tmp_path):
    server = WandbServer()
    shown = run_online(server, lambda process: server.stop(), WITH_TABLE="1")
    assert shown.count("To upload what it saved") == 1, shown
    run = read_wandb(tmp_path)
    assert run.steps("x") == [*range(50)]
    assert run.tables["table"][0][1].rows == ((1,),)


def test_wandb_helper_killed(run_online):
    def kill_helper(process):
        for helper in psutil.Process(process.pid).children():
            helper.kill()

    shown = run_online(WandbServer(), kill_helper)
    assert "wandb sync" in shown
    assert shown.count("WandbLogger failed") <= 1


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("pass", 0),
        ("raise KeyError", 1),
        (f"delivery.flush(); time.sleep(3); os.kill(os.getpid(), {signal.SIGKILL:d})", -signal.SIGKILL),
    ],
    ids=["exit", "exception", "sigkill"],
)
def test_the_last_points_arrive_without_close(launch, tmp_path, ending, code):
    loggers = f"[*loggers_in('.'), MlflowLogger(tracking_uri={mlflow_uri(tmp_path)!r})]"
    process = launch(f"delivery = Delivery({loggers}, RunInfo())\nsend(range(500))\n{ending}")
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=60)
    assert process.poll() == code
    assert len(read_jsonl(tmp_path / "metrics.jsonl")) == 500
    assert read_tensorboard(tmp_path / "tensorboard").steps("x") == [*range(500)]
    (in_mlflow,), in_wandb = (
        read_mlflow_runs(mlflow_uri(tmp_path), "rollscope").values(),
        read_wandb(tmp_path),
    )
    assert in_mlflow.steps("x") == in_wandb.steps("x") == [*range(500)]
    assert in_mlflow.status == {0: "FINISHED", 1: "FAILED"}.get(code, "RUNNING")
    assert code < 0 or in_wandb.exit_code == code


def test_a_full_disk_costs_only_the_records_written_while_it_is_full(launch, tmp_path):
    script = """
from resource import *
memory = MemoryLogger()
with Delivery([TensorBoardLogger("tb"), JsonlLogger("metrics.jsonl"), memory], RunInfo()) as delivery:
    limits = getrlimit(RLIMIT_FSIZE)
    setrlimit(RLIMIT_FSIZE, (4000, limits[1]))
    send(range(300))
    delivery.flush()
    setrlimit(RLIMIT_FSIZE, limits)
    send(range(300, 310))
print(len(memory.records), delivery.dropped)
"""
    printed, shown = launch(script).communicate(timeout=60)
    jsonl = [record.step for record in read_jsonl(tmp_path / "metrics.jsonl")]
    tensorboard = read_tensorboard(tmp_path / "tb").steps("x")
    for steps in (jsonl, tensorboard):
        assert 10 < len(steps) < 310
        assert steps == [*range(len(steps) - 10), *range(300, 310)]
    assert printed.split() == ["310", str(620 - len(jsonl) - len(tensorboard))]
    assert shown.count("File too large") == 2
