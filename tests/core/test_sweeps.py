"""Runs that train side by side with settings of their own."""

import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollscope import InputError, MetricsCallback, Monitor, Reporter, Rollout
from rollscope.callbacks import EarlyStoppingCallback
from rollscope.cli import main
from rollscope.integrations.scan import monitored_scan
from rollscope.loggers import (
    ConsoleLogger,
    JsonlLogger,
    MemoryLogger,
    TensorBoardLogger,
    WandbLogger,
    read_jsonl,
)
from tests.readback import read_tensorboard, read_wandb_runs

KEY = "episode/return/mean"
RATES, SEEDS = jnp.array([1e-4, 1e-3, 1e-2]), (5, 6, 7)
RUNS = [{"lr": rate, "seed": seed, "env": "same"} for rate in RATES for seed in SEEDS]
GROUPS = {"lr=0.0001": 1, "lr=0.001": 101, "lr=0.01": 1001}
RETURNS = jnp.array([0.0, 100, 1000])[:, None] + jnp.arange(3)


def sweep(loggers, returns=RETURNS, *, level="episodes", every=1, streams=False, callbacks=(), **options):
    monitor = Monitor([MetricsCallback(level, report_every=every), *callbacks])

    def train(score):
        def update(carry, _):
            return carry, {"rollout": Rollout(jnp.full((1, 2), score), jnp.ones((1, 2), bool))}

        return monitored_scan(monitor, update, (), length=4, stream=reporter if streams else None)[2]

    for _ in returns.shape:
        train = jax.vmap(train)
    with Reporter(monitor, loggers, **options) as reporter:
        if (packets := jax.jit(train)(returns)) is not None:
            reporter.report(packets)
    return reporter


@pytest.mark.heavy
@pytest.mark.parametrize("returns", [RETURNS, RETURNS.ravel()], ids=["nested", "flat"])
@pytest.mark.parametrize(("every", "streams"), [(1, False), (3, False), (2, True)])
def test_seeds_are_summarised_within_a_group_and_never_across(returns, every, streams):
    memory = MemoryLogger()
    sweep([memory], returns, every=every, streams=streams, runs=RUNS)
    assert {(record.group, record.scalars[KEY]) for record in memory.summaries} == set(GROUPS.items())
    assert {(record.group, record.seed, record.scalars[KEY]) for record in memory.records} == {
        (group, seed, middle + seed - 6) for group, middle in GROUPS.items() for seed in SEEDS
    }
    assert memory.summaries[-1].settings == {"lr": 0.01, "env": "same"}


@pytest.mark.filterwarnings("ignore:Not logged")
def test_every_logger_has_each_run_under_its_name_with_its_settings(tmp_path, capsys):
    memory, file = MemoryLogger(), tmp_path / "metrics.jsonl"
    trackers = [TensorBoardLogger(tmp_path / "tb"), WandbLogger(dir=tmp_path, name="try"), JsonlLogger(file)]
    runs = RUNS[:2] + RUNS[3:5]
    sweep(
        [memory, ConsoleLogger(), *trackers],
        RETURNS[:2, :2],
        level="episodes,health",
        runs=runs,
        config={"lr": 9},
    )

    board = read_tensorboard(tmp_path / "tb/lr=0.001/seed_6")
    assert board.values(KEY)[-1] == 101
    summary = read_tensorboard(tmp_path / "tb/lr=0.0001/summary")
    assert (summary.values(KEY)[-1], summary.config) == (0.5, {"lr": 0.0001, "env": "same"})
    assert "Diagnosis of 2 seeds of lr=0.0001" in summary.texts["diagnosis"][0][1]

    uploaded = {run.name: run for run in read_wandb_runs(tmp_path).values()}
    one = uploaded["try-lr=0.001-seed_6"]
    assert (len(uploaded), one.values(KEY)[-1], one.config["lr"], one.config["seed"]) == (6, 101, 0.001, 6)
    assert len({run.group for run in uploaded.values()}) == 2
    assert one.group == uploaded["try-lr=0.001-summary"].group

    assert [record for record in read_jsonl(file) if record.run < 0] == memory.summaries
    assert "lr=0.001, IQM of 2 seeds:  return 100.5" in capsys.readouterr().err
    main(["diagnose", str(file), "--json"])
    groups = json.loads(capsys.readouterr().out)["groups"]
    assert {group["group"]: [each["seed"] for each in group["results"]] for group in groups} == {
        "lr=0.0001": [5, 6],
        "lr=0.001": [5, 6],
    }
    with pytest.raises(InputError, match="already holds a run"):
        Reporter(Monitor([]), TensorBoardLogger(tmp_path / "tb"))


def test_a_setting_that_is_any_text_stays_inside_the_folder(tmp_path):
    texts = ["../../up", "a/b", "a%2Fb", "<b>:#?\0", "long " * 99, "long " * 99 + "er"]
    loggers = [TensorBoardLogger(tmp_path / "tb"), WandbLogger(dir=tmp_path)]
    sweep(loggers, jnp.arange(6.0), runs=[{"note": text} for text in texts])
    boards = map(read_tensorboard, (tmp_path / "tb").glob("note=*"))
    for runs in (boards, read_wandb_runs(tmp_path).values()):
        assert {run.config["note"]: run.values(KEY)[-1] for run in runs} == dict(
            zip(texts, range(6), strict=True)
        )


@pytest.mark.parametrize("streams", [False, True])
def test_a_wrong_number_of_runs_gives_both_numbers_and_loses_nothing(streams):
    memory = MemoryLogger()
    with pytest.raises(InputError, match=r"lists 6 runs, but the loop has 9 \(3 × 3\)"):
        sweep([memory], streams=streams, runs=RUNS[:6])
    assert (len(memory.records), len({record.group for record in memory.records}), memory.summaries) == (
        36,
        9,
        [],
    )


def test_nested_maps_that_nobody_described_warn_and_pool_nothing_across_the_outer_axis():
    memory = MemoryLogger()
    with pytest.warns(UserWarning, match="3 × 3 runs in nested maps") as caught:
        sweep([memory])
    assert [warning.filename for warning in caught] == [__file__]
    assert {record.scalars[KEY] for record in memory.summaries} == {1, 101, 1001}


@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        ({"lr": [1, 2]}, "a list with a dict"),
        ([], "a list with a dict"),
        ([0.1, 0.2], "a list with a dict"),
        ([{"seed": 1}, {"seed": 1}], "twice"),
        ([{"lr": 1}, {"lr": "1"}], "both read 'lr=1'"),
    ],
)
def test_bad_runs_are_refused(runs, cause):
    with pytest.raises(InputError, match=cause):
        Reporter(Monitor([]), [], runs=runs)


def test_names_come_from_nested_settings_and_runs_without_a_seed_are_numbered():
    memory = MemoryLogger()
    runs = [{"net": {"act": act, "size": np.int64(8)}} for act in (np.tanh, np.tanh, np.exp)]
    sweep([memory], jnp.arange(3.0), runs=runs)
    names = [(record.group, record.seed) for record in memory.records[:3]]
    assert names == [("net.act=tanh", 0), ("net.act=tanh", 1), ("net.act=exp", None)]
    assert {record.group for record in memory.summaries} == {"net.act=tanh"}


def test_numbers_streamed_under_vmap_reach_their_own_runs():
    memory = MemoryLogger()
    with Reporter(Monitor([]), [memory], runs=RUNS) as reporter:
        jax.jit(jax.vmap(jax.vmap(lambda score: reporter.stream({"eval": {"score": score}, "one": 1}, 7))))(
            RETURNS
        )
    assert [record.scalars for record in memory.records] == [
        {"eval/score": x, "one": 1} for x in RETURNS.ravel()
    ]
    assert {(record.group, record.scalars["eval/score"]) for record in memory.summaries} == set(
        GROUPS.items()
    )
    assert {record.step for record in memory.records} == {7}


def test_logging_from_a_debug_callback_under_vmap_is_pointed_to_stream(caplog):
    with Reporter(Monitor([]), [], runs=RUNS) as reporter:
        reporter.log({"score": 1}, step=1)
        reporter.log({"score": 1}, step=2)
        assert not caplog.records
        jax.vmap(lambda score: jax.debug.callback(lambda x: reporter.log({"score": x}), score))(
            RETURNS.ravel()
        )
        jax.effects_barrier()
    assert [(each.levelno, "reporter.stream" in each.message) for each in caplog.records] == [
        (logging.WARNING, True)
    ]


@pytest.mark.parametrize(("target", "stops"), [(1, True), (50, False)])
def test_early_stopping_waits_for_every_group(target, stops):
    stopper = EarlyStoppingCallback(KEY, target=target)
    assert bool(sweep([], callbacks=[stopper], runs=RUNS).stop_reason) == stops
    restored = EarlyStoppingCallback(KEY, target=target)
    restored.load_state_dict(json.loads(json.dumps(stopper.state_dict())))
    assert {group: each["best"] for group, each in restored.state_dict()["groups"].items()} == GROUPS
