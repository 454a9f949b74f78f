import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollscope import Callback, MetricsCallback, Monitor, Reporter
from rollscope.core.host.stopwatch import Spans
from rollscope.loggers import JsonlLogger, MemoryLogger, TensorBoardLogger, WandbLogger, read_jsonl
from tests.core.test_monitor import constant, run
from tests.helpers import one_env, output_of, python
from tests.readback import read_tensorboard, read_wandb

pytestmark = pytest.mark.filterwarnings("ignore:Not logged")

MEAN = "rollout_batch/reward/mean"


def test_a_late_key_and_a_huge_step_reach_every_logger(tmp_path):
    monitor = Monitor([MetricsCallback("episodes")])
    state = monitor.init(rollout=one_env([1, 1, 1]), step=2_199_999_996)
    loggers = [
        TensorBoardLogger(tmp_path / "tb"),
        WandbLogger(dir=tmp_path),
        JsonlLogger(tmp_path / "m.jsonl"),
    ]
    with Reporter(monitor, loggers) as reporter:
        for rollout in (one_env([1, 1, 1]), one_env([1], [0])):
            state, packet = monitor.drain(monitor.observe(state, rollout=rollout))
            reporter.report(packet)
    for tracker in (read_tensorboard(tmp_path / "tb"), read_wandb(tmp_path)):
        assert tracker.values("episode/count") == [0, 1]
        assert tracker.scalars["episode/return/mean"] == [(2_200_000_000, 4)]
    assert [record.step for record in read_jsonl(tmp_path / "m.jsonl")] == [2_199_999_999, 2_200_000_000]


def test_a_foreign_loop_may_send_different_keys_each_time():
    memory = MemoryLogger()
    with Reporter(Monitor([]), [memory]) as reporter:
        for step, values in [
            (0, {"eval/a": 1}),
            (100, {"episode/b": 2}),
            (100, {"eval": {"a": 3}}),
            (200, {}),
        ]:
            reporter.log(values, step)
    found = [(record.step, *item) for record in memory.records for item in record.scalars.items()]
    assert found == [(0, "eval/a", 1), (100, "episode/b", 2), (100, "eval/a", 3)]


@pytest.mark.parametrize("rewards", [2.0, [1.0, 3.0], [[1.0, 2.0], [3.0, 4.0]]])
def test_streaming_gives_what_scan_outputs_give(rewards):
    monitor, streamed, returned = (
        Monitor([MetricsCallback("rollout_stats", report_every=2)]),
        MemoryLogger(),
        MemoryLogger(),
    )

    def loop(reward):
        def update(state, _):
            state, packet = monitor.drain(monitor.observe(state, rollout=constant(reward)))
            live.stream(packet)
            return state, packet

        return jax.lax.scan(update, monitor.init(rollout=constant(0.0)), length=6)[1]

    for _ in range(np.ndim(rewards)):
        loop = jax.vmap(loop)
    with Reporter(monitor, [streamed]) as live, Reporter(monitor, [returned]) as afterwards:
        afterwards.report(jax.jit(loop)(jnp.array(rewards)))
    assert (streamed.records, streamed.summaries) == (returned.records, returned.summaries)
    assert [record.scalars[MEAN] for record in streamed.records] == np.ravel(rewards).tolist() * 3
    of_seeds = np.mean(rewards, axis=-1).ravel().tolist() if np.ndim(rewards) else []
    assert [record.scalars[MEAN] for record in streamed.summaries] == of_seeds * 3


def test_streaming_from_a_python_loop_compiles_only_once():
    monitor, memory = Monitor([MetricsCallback("rollout_stats", report_every=2)]), MemoryLogger()
    state, compiling = monitor.init(rollout=constant(0.0)), []
    with Reporter(monitor, [memory]) as reporter:
        for _ in range(4):
            state, packet = monitor.drain(monitor.observe(state, rollout=constant(2.0)))
            reporter.stream(packet)
            compiling.append(reporter.stopwatch.compiling.seconds)
    assert [record.scalars[MEAN] for record in memory.records] == [2, 2]
    assert compiling[-1] == compiling[1]


@pytest.mark.parametrize("hook", ["summarize", "on_report", "on_end"])
def test_a_callback_that_raises_is_named_and_loses_nothing(hook):
    def fail(*_):
        raise KeyError("oops")

    monitor = Monitor([type("Faulty", (Callback,), {hook: fail})(), MetricsCallback("rollout_stats")])
    memory = MemoryLogger()
    with pytest.raises(KeyError, match="callback Faulty"), Reporter(monitor, [memory]) as reporter:
        reporter.report(run(monitor, 1.0, 4)[1])
    assert [record.scalars[MEAN] for record in memory.records] == [1] * 4


class Diary(Callback):
    ended = False

    def on_start(self, reporter):
        reporter.log({"parameters": 7})

    def on_end(self, reporter):
        self.ended = True
        reporter.log({"bye": 1})


def test_what_is_logged_in_on_start_is_at_step_0_and_one_logger_needs_no_list():
    memory = MemoryLogger()
    Reporter(Monitor([Diary()]), memory).close()
    assert [(record.step, record.scalars) for record in memory.records] == [
        (0, {"parameters": 7}),
        (0, {"bye": 1}),
    ]
    with pytest.raises(ValueError, match="'wandb' is not a logger"):
        Reporter(Monitor([]), "wandb")


@pytest.mark.parametrize("culprit", ["logger", "callback"])
def test_every_callback_that_started_ends_when_the_start_fails(culprit):
    def fail(*_):
        raise KeyError("oops")

    first, last = Diary(), Diary()
    faulty = type("Faulty", (Callback,), {"on_start": fail} if culprit == "callback" else {})()
    with pytest.raises(KeyError, match="oops"):
        Reporter(
            Monitor([first, faulty, last]),
            [MemoryLogger(), type("Faulty", (MemoryLogger,), {"start": fail})()],
        )
    assert (first.ended, last.ended) == (True, culprit == "logger")


def test_an_exception_in_the_loop_loses_nothing():
    monitor, memory = Monitor([MetricsCallback("rollout_stats")]), MemoryLogger()
    reporter = Reporter(monitor, [memory])
    reporter.report(run(monitor, 1.0, 500)[1])
    with pytest.raises(ZeroDivisionError), reporter:
        1 / 0  # noqa: B018
    assert len(memory.records) == 500
    reporter.close()
    with pytest.raises(ValueError, match="closed"):
        reporter.log({"x": 1})


@pytest.mark.heavy
def test_the_last_packet_is_written_at_exit_without_close(tmp_path):
    script = f"""
import jax
from rollscope import MetricsCallback, Monitor, Reporter
from rollscope.loggers import JsonlLogger
from tests.core.test_monitor import run

monitor = Monitor([MetricsCallback("episodes")])
reporter = Reporter(monitor, [JsonlLogger({str(tmp_path / "m.jsonl")!r})])
reporter.report(jax.jit(lambda: run(monitor, 1.0, 500)[1])())
"""
    output_of(python("-c", script))
    assert len(list(read_jsonl(tmp_path / "m.jsonl"))) == 500


def test_compiling_and_pauses_are_kept_out_of_the_rate(monkeypatch):
    monitor, memory, now = Monitor([MetricsCallback("throughput")]), MemoryLogger(), [100.0]
    packets = jax.device_get(run(monitor, 1.0, 2)[1])
    first, second = (packets.replace(words=words) for words in packets.words)
    monkeypatch.setattr(time, "time", lambda: now[0])
    with Reporter(monitor, [memory]) as reporter:
        reporter.report(first)
        jax.monitoring.record_event_time_span("/jax/core/compile/backend_compile_duration", 101, 131)
        now[0] = 132
        with reporter.paused():
            now[0] = 150
        reporter.report(second)
    assert "throughput/train_sps" not in memory.records[0].scalars
    assert memory.records[1].scalars["throughput/train_sps"] == 6 / 2
    assert memory.records[1].scalars["throughput/compile_seconds"] == 30


def test_nested_spans_count_once():
    spans = Spans()
    for span in [(0, 1), (3, 4), (5, 6), (2, 8)]:
        spans.add(*span)
    assert spans.seconds == 7
