"""Every logger that stores records, through the same life cycle, read back by its own reader."""

import math
import sys
from dataclasses import replace

import numpy as np
import pytest

from rollscope.core.errors import InputError
from rollscope.core.host.delivery import Delivery
from rollscope.core.records import SUMMARY_RUN, Record
from rollscope.loggers import (
    Alarm,
    Histogram,
    JsonlLogger,
    MemoryLogger,
    MlflowLogger,
    RunInfo,
    Table,
    TensorBoardLogger,
    Video,
    WandbLogger,
    read_jsonl,
)
from rollscope.loggers.mlflow_run import mlflow_key
from tests.readback import Run, mlflow_uri, read_mlflow_runs, read_tensorboard, read_wandb_runs

INFO = RunInfo({"lr": np.float32(0.5), "net": {"sizes": (64, 64)}}, id="abc")
AWKWARD = ["a b", "a_b", "a^b", "é/λ", "../..", "/x", "<b>x</b>", "*a*b", "k" * 300, "k" * 301, "p99.9"]
AWKWARD += ["critic_R^2", "critic_R_2", mlflow_key("critic_R^2"), "é" * 200, "x/", "a\n"]
MARKUP = "__init__ *a* `b` ``` <img src=x> ![i](x) [l](x) <script>1</script> &amp; | # é\n- two"


class Destination:
    def __init__(self, kind, folder):
        self.kind, self.folder = kind, folder
        self.logger = {
            "memory": MemoryLogger,
            "jsonl": lambda: JsonlLogger(folder / "metrics.jsonl"),
            "tensorboard": lambda: TensorBoardLogger(folder),
            "wandb": lambda: WandbLogger(project="tests", dir=folder),
            "mlflow": lambda: MlflowLogger(folder.name, tracking_uri=mlflow_uri(folder.parent)),
        }[kind]()
        self.spelling = mlflow_key if kind == "mlflow" else str

    def log(self, *records, info=INFO):
        with Delivery([self.logger], info) as delivery:
            for record in records:
                delivery.send(record)
        assert delivery.dropped == 0
        self.logger.close()  # a second time

    def read(self, name="", index=0):
        if self.kind == "tensorboard":
            return read_tensorboard(self.folder / name)
        if self.kind == "wandb":
            return read_wandb_runs(self.folder)[f"abc-{name}" if name else "abc"]
        if self.kind == "mlflow":
            return read_mlflow_runs(mlflow_uri(self.folder.parent), self.folder.name)[
                f"abc-{name}".strip("-")
            ]
        if self.kind == "jsonl":
            records = read_jsonl(self.folder / "metrics.jsonl")
        else:
            records = self.logger.records + self.logger.summaries
        run = Run()
        for record in (record for record in records if record.run == index):
            stores = {float: run.scalars, Histogram: run.histograms, Table: run.tables, str: run.texts}
            alarms = {f"alarms/{alarm.name}": alarm.message for alarm in record.alarms}
            for values in (record.scalars, record.histograms, record.tables, record.media, alarms):
                for key, value in values.items():
                    stores.get(type(value), run.videos)[key].append(
                        (record.step, getattr(value, "gif", value))
                    )
        return run


@pytest.fixture(params=["memory", "jsonl", "tensorboard", "wandb", "mlflow"])
def destination(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)  # where MLflow puts artifacts
    return Destination(request.param, tmp_path)


@pytest.mark.heavy
def test_late_rows_new_keys_and_large_steps(destination):
    destination.log(
        Record(100, {"train": 1.0}),
        Record(50, {"eval": 2.0}),
        Record(100, {"other": math.inf}),
        Record(200),
        Record(2_200_000_000, {"train": 3.0}),
    )
    infinity = sys.float_info.max if destination.kind == "mlflow" else math.inf
    expected = {"train": [(100, 1), (2_200_000_000, 3)], "eval": [(50, 2)], "other": [(100, infinity)]}
    assert destination.read().scalars == expected


def test_a_resume_does_not_double_back(destination):
    destination.log(*(Record(step, {"x": 0.0}) for step in range(1, 6)))
    destination.log(*(Record(step, {"x": 1.0}) for step in range(4, 7)), info=replace(INFO, resume_step=3))
    kept = 5 if destination.kind == "wandb" else 3  # it cannot take rows back
    expected = [(step, 0) for step in range(1, kept + 1)] + [(4, 1), (5, 1), (6, 1)]
    assert destination.read().scalars["x"] == expected


def test_no_histogram_ends_the_run(destination):
    samples = [[1, 2, math.nan], [math.nan] * 2, [], [1e8] * 4, [-1e28, 1e28]]
    destination.log(*(Record(step).add({"h": Histogram.of(values)}) for step, values in enumerate(samples)))
    totals = [(step, sum(histogram.counts)) for step, histogram in destination.read().histograms["h"]]
    assert totals == [(0, 2), (3, 4), (4, 2)]


def test_each_seed_is_its_own_run(destination):
    runs = {"seed_0": 0, "seed_1": 1, "summary": SUMMARY_RUN}
    destination.log(*(Record(8, {"x": float(index)}, run=index, num_runs=2) for index in runs.values()))
    for name, index in runs.items():
        assert destination.read(name, index).scalars == {"x": [(8, index)]}
        if destination.kind == "wandb":
            assert destination.read(name).group == "abc"


@pytest.mark.parametrize("kind", ["scalars", "texts", "tables", "videos"])
def test_awkward_keys_keep_their_spelling(destination, kind):
    def value(index):
        video = Video.of([np.full((2, 2, 3), index, np.uint8)])
        table = Table(("n",), ((str(index),),))
        return {"scalars": float(index), "texts": str(index), "tables": table, "videos": video}[kind]

    values = {key: value(index) for index, key in enumerate(AWKWARD)}
    destination.log(Record(1).add(values))
    expected = {
        destination.spelling(key): [(1, getattr(value, "gif", value))] for key, value in values.items()
    }
    assert len(expected) == len(AWKWARD)
    assert getattr(destination.read(), kind) == expected


def test_keys_that_clash_stay_apart(destination):
    scalars = {"env_step": 1.0, "env_step_scalar": 2.0, "_step": 3.0, "x": 4.0, "\ud800": 5.0}
    destination.log(Record(9, scalars, {"x": Histogram((0.0, 1.0), (6,))}))
    run = destination.read()
    assert sorted(run.scalars.values()) == [[(9, value)] for value in scalars.values()]
    assert list(run.histograms.values()) == [[(9, Histogram((0.0, 1.0), (6,)))]]


def test_text_stays_text(destination):
    table = Table((MARKUP, "b"), ((MARKUP, "1"),))
    destination.log(Record(1, alarms=[Alarm("nan", MARKUP)]).add({"text": MARKUP, "table": table}))
    run = destination.read()
    assert run.texts == {"text": [(1, MARKUP)], "alarms/nan": [(1, MARKUP)]}
    assert run.tables == {"table": [(1, table)]}
    assert not getattr(run, "html_tags", set()) & {"a", "img", "em", "strong", "li"}


def test_mlflow_has_parameters_and_says_how_the_run_ended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    destination = Destination("mlflow", tmp_path)
    for resume_step, error, status in [(None, KeyError, "FAILED"), (1, KeyboardInterrupt, "KILLED")]:
        info = replace(INFO, resume_step=resume_step)
        with pytest.raises(error), Delivery([destination.logger], info) as delivery:  # noqa: PT012
            delivery.send(Record(1, {"episode/return/p99.9": 1.0}))
            raise error
        assert destination.read().status == status
    destination.log(Record(2), info=replace(INFO, config={"lr": 9}, resume_step=1))
    run = destination.read()
    assert (run.status, run.config) == ("FINISHED", {"lr": "9", "net.sizes": "[64, 64]"})
    assert list(run.scalars) == ["episode/return/p99.9"]
    with pytest.raises(InputError, match=r"MlflowLogger cannot start.*nowhere"):
        MlflowLogger(tracking_uri="nowhere://x").start(INFO)


@pytest.mark.parametrize("kind", ["jsonl", "tensorboard", "wandb"])
def test_a_folder_that_cannot_be_written(kind, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot write.*Choose another"):
        Destination(kind, tmp_path / "file" / "run").log()


@pytest.mark.parametrize("kind", ["jsonl", "tensorboard"])
def test_two_runs_cannot_share_a_folder(kind, tmp_path):
    with Delivery([Destination(kind, tmp_path).logger], INFO) as first:
        with pytest.raises(InputError, match="Another run"):
            Destination(kind, tmp_path).log()
        first.send(Record(1, {"x": 1.0}))
    with pytest.raises(InputError, match=r"already holds a run.*`resume_step` to `Reporter`.*--resume"):
        Destination(kind, tmp_path).log()


def test_tensorboard_has_hyperparameters_and_true_bin_edges(tmp_path):
    destination = Destination("tensorboard", tmp_path)
    destination.log(Record(1, histograms={"h": Histogram((0.0, 1.0, 2.0, 3.0), (0, 5, 0))}))
    run = destination.read()
    assert run.config == {"lr": 0.5, "net/sizes": "[64, 64]"}
    assert run.histograms["h"] == [(1, Histogram((1.0, 2.0), (5,)))]


def test_wandb_runs_in_one_process_and_folder_stay_apart(tmp_path):
    import wandb

    users_run = wandb.init(dir=tmp_path, id="users", reinit="create_new")
    loggers = [WandbLogger(users_run), WandbLogger(dir=tmp_path, id="own", config={"extra": 1})]
    with Delivery(loggers, INFO) as delivery:
        delivery.send(Record(5, {"x": 1.0}, alarms=[Alarm("nan", "Look.")]))
    users_run.log({"later": 2.0})
    users_run.finish()
    users, own = (read_wandb_runs(tmp_path)[run_id] for run_id in ("users", "own"))
    assert (users.values("later"), users.scalars["x"], own.scalars) == ([2], [(5, 1)], {"x": [(5, 1)]})
    assert own.config == {"lr": 0.5, "net": {"sizes": [64, 64]}, "extra": 1} == {**users.config, "extra": 1}
    assert (own.exit_code, own.alerts, own.x_axes["x"]) == (0, [("nan", "Look.")], "env_step")
    assert not users.x_axes.keys() & {"later", "*"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"projct": "a"}, "projct"),
        ({"project": "a/b"}, "a/b"),
        ({"mode": "of"}, "mode"),
        ({"run": "a"}, "project="),
    ],
)
def test_bad_wandb_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        WandbLogger(**arguments).start(INFO)


def test_wandb_rows_are_the_same_in_the_loggers_run_as_in_the_users(tmp_path):
    import wandb

    users_run = wandb.init(dir=tmp_path, id="users", reinit="create_new")
    with Delivery([WandbLogger(users_run), WandbLogger(dir=tmp_path, id="own")], INFO) as delivery:
        for step, value in enumerate([0.0, 1 / 3, -1e300, math.inf, np.float32(2), 5e-324]):
            delivery.send(Record(step, {"a,b": value, "c.d": 1.0}, {"h": Histogram((0.1, 0.7), (step,))}))
    users_run.finish()
    runs = read_wandb_runs(tmp_path)
    users, own = (
        [{**row, "_timestamp": 0, "_runtime": 0} for row in runs[name].rows] for name in ("users", "own")
    )
    assert len(own) == 6
    assert own == users


def test_wandb_may_be_disabled(tmp_path):
    with Delivery([WandbLogger(dir=tmp_path, mode="disabled")], INFO) as delivery:
        for step in range(2):
            delivery.send(Record(step).add({"x": 1, "text": "a", "table": Table(("a",), ((1,),))}))
    assert delivery.dropped == 0
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["wandb", "mlflow"])
def test_a_tracker_keeps_the_final_score(tmp_path, kind):
    destination = Destination(kind, tmp_path)
    destination.log(*(Record(step, {"episode/return/mean": step}) for step in (50, 100)))
    run = destination.read()
    assert (run.summary["final_score"] if kind == "wandb" else run.values("final_score")[-1]) == 95
