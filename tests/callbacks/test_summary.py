import json
import logging

import pytest

from rollscope import MetricsCallback, Monitor, Reporter
from rollscope.callbacks import CheckpointCallback
from rollscope.callbacks.health import summary
from rollscope.cli import main
from rollscope.core.levels import NONE
from rollscope.integrations.shared.relay import Relay
from rollscope.loggers import (
    Alarm,
    ConsoleLogger,
    JsonlLogger,
    MemoryLogger,
    TensorBoardLogger,
    WandbLogger,
    read_jsonl,
)
from tests.diagnosis.made import COLLAPSING, FLAT, RISING, records_of
from tests.helpers import one_env, tiny_config, train
from tests.readback import read_tensorboard, read_wandb_runs

MARKUP = "<img src=x> **bold** ``` \x1b[2J"


def reporter_for(loggers, metrics=None, **options):
    return Reporter(Monitor([metrics or MetricsCallback("health")]), loggers, **options)


def replay(reporter, records, seeds=1):
    with reporter:
        for record in records:
            reporter.log([{**record.scalars, "alarm": next(iter(record.alarms), None)}] * seeds, record.step)


@pytest.mark.parametrize("seeds", [1, 2])
def test_every_destination_gets_what_diagnose_prints_and_no_further_record(seeds, tmp_path, capsys):
    records, memory = records_of(COLLAPSING[::2]), MemoryLogger()
    records[2].alarms.append(Alarm("own", MARKUP))
    stores = [TensorBoardLogger(tmp_path), WandbLogger(dir=tmp_path), JsonlLogger(tmp_path / "metrics.jsonl")]
    replay(reporter_for([memory, ConsoleLogger(), *stores], run_id="abc"), records, seeds)
    console = capsys.readouterr().err
    main(["diagnose", str(tmp_path)])
    text = capsys.readouterr().out.rstrip()
    assert "Finding collapsed" in text
    assert "<img src=x> **bold** ``` \\x1b[2J" in text

    assert console.count(text) == 1
    assert [record.media for record in memory.records] == [{}] * (50 * seeds - 1) + [{"diagnosis": text}]
    stored = read_jsonl(tmp_path / "metrics.jsonl")
    assert (len(stored), any(record.media for record in stored)) == (50 if seeds == 1 else 150, False)
    board = read_tensorboard(tmp_path / ("summary" if seeds > 1 else ""))
    assert board.texts["diagnosis"] == [(records[-1].step, text)]
    assert not board.html_tags & {"img", "strong"}
    runs = read_wandb_runs(tmp_path)
    shown = {name: run.summary["diagnosis"] for name, run in runs.items() if "diagnosis" in run.summary}
    assert shown == {"abc-summary" if seeds > 1 else "abc": text}
    assert {len(run.rows) for run in runs.values()} == {50}


@pytest.mark.parametrize(("levels", "level"), [(RISING, logging.INFO), (FLAT, logging.WARNING)])
def test_without_a_console_it_is_a_warning_only_with_findings(levels, level, caplog):
    with caplog.at_level(logging.INFO, "rollscope"):
        replay(reporter_for([]), records_of(levels))
    assert [(each.levelno, each.message.startswith("Diagnosis")) for each in caplog.records] == [
        (level, True)
    ]


def test_there_is_none_without_health_or_without_records(capsys):
    replay(reporter_for([ConsoleLogger()], MetricsCallback("basic")), records_of(FLAT))
    replay(reporter_for([ConsoleLogger()]), [])
    assert "Diagnosis" not in capsys.readouterr().err


def test_it_comes_when_the_loop_or_another_logger_raises(caplog):
    class Broken(MemoryLogger):
        def write_diagnosis(self, text, step, group):
            raise OSError("disk full")

    def records():
        yield from records_of(RISING)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        replay(reporter_for([Broken(), memory := MemoryLogger()]), records())
    assert "nothing was found" in memory.records[-1].media["diagnosis"]
    assert "Broken failed, and the run goes on: OSError: disk full" in caplog.text


def test_a_fault_of_its_own_does_not_fail_the_run(monkeypatch, caplog):
    monkeypatch.setattr(summary, "as_text", lambda diagnosis: 1 / 0)
    replay(reporter_for([memory := MemoryLogger()]), records_of(RISING))
    assert len(memory.records) == 100
    assert "summary failed, and the run goes on: ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("remembers", [True, False])
def test_after_a_resume_it_judges_the_whole_run_or_says_what_it_lacks(remembers):
    records, memory = records_of(FLAT), MemoryLogger()
    replay(first := reporter_for([]), records[:60])
    metrics = MetricsCallback("health")
    if remembers:
        state = first.monitor.members["HealthSummary"].callback.state_dict()
        metrics.parts[-1].load_state_dict(json.loads(json.dumps(state, allow_nan=False)))
    replay(reporter_for([memory], metrics, run_id=first.run_id, resume_step=first.step), records[60:])
    text = " ".join(memory.records[-1].media["diagnosis"].split())
    assert ("Finding never_learnt" in text, "from before the resume" in text) == (remembers, not remembers)


def test_a_callback_that_is_used_again_forgets_the_earlier_run():
    metrics, memory = MetricsCallback("health"), MemoryLogger()
    replay(reporter_for([], metrics), records_of(RISING))
    replay(reporter_for([memory], metrics), records_of(FLAT))
    assert "Finding never_learnt" in memory.records[-1].media["diagnosis"]


def test_it_sees_the_values_that_an_integration_adds_last():
    relay = Relay([memory := MemoryLogger()], "health", None)
    with relay.running({}):
        for record in records_of(FLAT[:10], {"learning_rate": 1e-6}):
            relay.update(record.step, {NONE: record.scalars}, rollout=one_env([1, 2]))
    assert len(memory.records) == 10
    assert "Finding learning_rate_too_low" in memory.records[-1].media["diagnosis"]


@pytest.mark.heavy
def test_the_trainers_checkpoint_carries_it(tmp_path):
    def fit(updates, **options):
        callbacks = MetricsCallback("episodes,health"), CheckpointCallback(tmp_path)
        config = tiny_config(updates, learning_rate_schedule="constant")
        return train(*callbacks, config=config, **options)[1][-1].media["diagnosis"]

    assert "steps 128 to 256" in fit(2)
    assert "steps 128 to 512" in fit(4, resume=tmp_path)
