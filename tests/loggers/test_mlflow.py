"""MLflow as its users run it: on files, on SQL and behind a server, and with several jobs at once."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import mlflow
import pytest

from rollscope import InputError
from rollscope.core.host.delivery import Delivery
from rollscope.core.records import SUMMARY_RUN, Record
from rollscope.loggers import MlflowLogger, RunInfo
from tests.helpers import output_of, python

pytestmark = pytest.mark.heavy

RETURN = "episode/return/mean"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A real server that keeps its runs in files, which its clients cannot see."""
    folder = tmp_path_factory.mktemp("server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = python(
        *("-m", "uvicorn", "mlflow.server.fastapi_app:app", "--host", "127.0.0.1", "--port", port),
        *("--log-level", "error"),
        cwd=folder,
        MLFLOW_ALLOW_FILE_STORE="true",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        _MLFLOW_SERVER_FILE_STORE=str(folder / "runs"),
        _MLFLOW_SERVER_ARTIFACT_ROOT=str(folder / "artifacts"),
    )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 200
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                httpx.get(f"{url}/health", trust_env=False)
                break
            time.sleep(0.2)
        assert process.poll() is None, process.stdout.read()
        yield url
    finally:
        process.kill()


class Store:
    def __init__(self, uri, experiment):
        self.uri, self.experiment, self.client = uri, experiment, mlflow.MlflowClient(uri)

    def logger(self):
        return MlflowLogger(self.experiment, tracking_uri=self.uri)

    def log(self, *records, logger=None, resume_step=None, **config):
        info = RunInfo(config, id="abc", resume_step=resume_step)
        with Delivery([logger or self.logger()], info) as delivery:
            for record in records:
                delivery.send(record)
        assert delivery.dropped == 0

    def runs(self):
        found = self.client.search_runs([self.client.get_experiment_by_name(self.experiment).experiment_id])
        return sorted(found, key=lambda run: run.info.run_name)

    def history(self, run, key):
        points = self.client.get_metric_history(run.info.run_id, key)
        return sorted((point.step, point.value) for point in points)


@pytest.fixture(params=["files", "sqlite", "server"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)  # where a SQL store puts artifacts
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    if request.param == "server":
        return Store(request.getfixturevalue("server"), tmp_path.name)
    uris = {"files": (tmp_path / "runs").as_uri(), "sqlite": f"sqlite:///{tmp_path.parent}/mlflow.db"}
    return Store(uris[request.param], tmp_path.name)


def test_a_resume_leaves_the_true_points_files_and_settings(store):
    store.log(
        *(Record(step, {RETURN: 900.0}).add({"note": "old"}) for step in (100, 200, 300)), total_steps=300
    )
    (old,) = store.runs()
    store.client.set_tag(old.info.run_id, "mine", "kept")
    store.client.log_text(old.info.run_id, "kept", "model/999.txt")
    store.log(Record(200, {RETURN: 2.0}), resume_step=100, total_steps=200)
    (run,) = store.runs()
    assert (run.data.metrics, run.data.params) == ({RETURN: 2}, {"total_steps": "200"})
    assert (run.info.run_name, run.info.status, run.data.tags["mine"]) == ("abc", "FINISHED", "kept")
    assert store.history(run, RETURN) == [(100, 900), (200, 2)]
    folder = Path(run.info.artifact_uri.removeprefix("file://"))
    assert sorted(file.name for file in folder.rglob("*.txt")) == ["100.txt", "999.txt"]
    assert store.client.get_run(old.info.run_id).data.tags["rollscope.replaced_by"] == run.info.run_id

    store.log(Record(300, {RETURN: 3.0}), resume_step=200, total_steps=200, added=1)
    (same,) = store.runs()
    assert (same.info.run_id, same.data.metrics, same.data.params["added"]) == (
        run.info.run_id,
        {RETURN: 3},
        "1",
    )


@pytest.mark.parametrize("store", ["files"], indirect=True)
def test_a_copy_that_is_cut_short_loses_nothing(store, monkeypatch):
    store.log(Record(1, {"x": 1.0}), Record(2, {"x": 9.0}))
    with monkeypatch.context() as patched, pytest.raises(AssertionError):  # noqa: PT012
        patched.setattr(mlflow.MlflowClient, "get_metric_history", None)
        store.log(Record(2, {"x": 2.0}), resume_step=1)
    store.log(Record(2, {"x": 2.0}), resume_step=1)
    (run,) = store.runs()
    assert store.history(run, "x") == [(1, 1), (2, 2)]


def test_jobs_that_start_together_share_one_new_experiment(store, monkeypatch):
    # A server that stores files has no guard against two requests in the same instant.
    delays = [0.3, 0.9, 1.5] if store.uri.startswith("http") else [0.3] * 3

    def slowly(*arguments, real=mlflow.MlflowClient.create_experiment):
        time.sleep(delays.pop())  # so that each job has looked before the first has made it
        return real(*arguments)

    monkeypatch.setattr(mlflow.MlflowClient, "create_experiment", slowly)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: store.log(Record(1, {"x": 1.0})), range(3)))
    assert [run.data.metrics for run in store.runs()] == [{"x": 1}] * 3


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    "way", ["MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID", "start_run"]
)
def test_a_launchers_run_or_experiment_is_used(store, way, monkeypatch, request):
    experiment = store.client.create_experiment(store.experiment)
    parent = store.client.create_run(experiment, run_name="launcher").info.run_id
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    if way == "start_run":
        mlflow.start_run(parent)
        request.addfinalizer(mlflow.end_run)
    else:
        monkeypatch.setenv(way, {"NAME": store.experiment, "T_ID": experiment}.get(way[-4:], parent))
    store.log(Record(1, {"x": 1.0}), logger=MlflowLogger())
    ours, launchers = store.runs()
    assert (ours.data.metrics, launchers.info.status) == ({"x": 1}, "RUNNING")
    assert ours.data.tags.get("mlflow.parentRunId") == (None if "EXPERIMENT" in way else parent)


@pytest.mark.parametrize("store", ["files"], indirect=True)
def test_a_launchers_run_that_does_not_exist_is_named(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    store.log(Record(1, {"x": 1.0}))  # this logger has a store of its own
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    with pytest.raises(InputError, match="0" * 32):
        store.log(logger=MlflowLogger())


def test_a_deleted_run_costs_only_its_own_points_and_they_are_counted(store, caplog):
    with Delivery([store.logger()], RunInfo()) as delivery:
        for step in range(6):
            for run in range(3):
                delivery.send(Record(step, {"x": 1.0}, run=run, num_runs=3))
            if step == 1:
                delivery.flush()
                store.client.delete_run(store.runs()[1].info.run_id)
    assert [(len(store.history(run, "x")), run.info.status) for run in store.runs()] == [(6, "FINISHED")] * 2
    assert delivery.dropped == 4
    assert "MlflowLogger lost 4 of 18 records" in caplog.text


def test_keys_that_a_store_would_confuse_stay_apart(store):
    scalars = {RETURN: 1.0, f"{RETURN}/ci_low": 2.0, "loss/actor": 3.0, "loss": 4.0}
    config = {"opt": {"lr": 1}, "opt.lr": 2, "net": 3, "net/width": 4}
    store.log(Record(1, scalars, run=SUMMARY_RUN, num_runs=2), **config)
    later = {key: 10 * value for key, value in reversed(scalars.items())}
    store.log(Record(2, later, run=SUMMARY_RUN, num_runs=2), resume_step=1, **config)
    (run,) = store.runs()
    names = scalars if "sqlite" in store.uri else [RETURN, f"{RETURN}.ci_low", "loss/actor", "loss.value"]
    assert run.data.metrics == dict(zip(names, [10, 20, 30, 40], strict=True))
    assert (sorted(run.data.params.values()), run.data.params["opt.lr"]) == (["1", "2", "3", "4"], "1")


@pytest.mark.slow
def test_jobs_that_start_together_share_one_new_database(tmp_path):
    script = """
import multiprocessing, sys, mlflow.store.tracking.sqlalchemy_store
from rollscope.loggers import MlflowLogger, RunInfo

def job():
    together.wait()
    MlflowLogger(tracking_uri="sqlite:///new/mlflow.db").start(RunInfo())

forking = multiprocessing.get_context("fork")
together, jobs = forking.Barrier(3), [forking.Process(target=job) for _ in range(3)]
for each in jobs:
    each.start()
sys.exit(any([each.join() or each.exitcode for each in jobs]))
"""
    output_of(python("-c", script, cwd=tmp_path))
    assert mlflow.MlflowClient(f"sqlite:///{tmp_path}/new/mlflow.db").get_experiment_by_name("rollscope")
