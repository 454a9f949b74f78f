"""What a release stored opens in every later one. Running this module stores a new format version."""

import re
import shutil
from pathlib import Path

import pytest

from rollscope import MetricsCallback, Reporter, Trainer
from rollscope.callbacks import CheckpointCallback
from rollscope.callbacks.trainer import checkpoint_store
from rollscope.datasets import read_profile
from rollscope.envs import make
from rollscope.loggers import JsonlLogger, MemoryLogger, read_jsonl
from tests.helpers import ROOT, curves, output_of, python, tiny_config
from tests.released import own_loop, training

STORED = Path(__file__).with_name("stored")
VERSIONS = range(1, checkpoint_store.FORMAT_VERSION + 1)

pytestmark = pytest.mark.filterwarnings("error:The checkpoint")


def values_of(record):
    """Earlier releases' intervals over few seeds were too narrow."""
    return {
        key: value for key, value in curves([record]).items() if not key[0].endswith(("/ci_low", "/ci_high"))
    }


def words_of(alarm):
    """Some alarms quoted the update's first bad minibatch, and now quote its worst."""
    quotes_a_minibatch = alarm.name in ("kl_spike", "entropy_collapse", "exploding_gradients")
    return re.sub(r"\d[\d.e+-]*", "", alarm.message) if quotes_a_minibatch else alarm.message


def assert_same_records(found, expected, rel, words):
    """Every key and alarm of each record. `words` says whether alarms must also quote the same numbers."""
    assert [(each.step, each.run) for each in found] == [(each.step, each.run) for each in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert values_of(ours) == pytest.approx(values_of(theirs), rel=rel, abs=rel / 10)
        assert sorted(each.name for each in ours.alarms) == sorted(each.name for each in theirs.alarms)
        messages = {each.name: words_of(each) for each in ours.alarms}
        for alarm in theirs.alarms if words else ():
            assert messages[alarm.name].startswith(words_of(alarm))
        assert ours.histograms.keys() == theirs.histograms.keys()
        for key, histogram in theirs.histograms.items():
            assert ours.histograms[key].edges == pytest.approx(histogram.edges, rel=rel, abs=rel), key
            assert sum(ours.histograms[key].counts) == sum(histogram.counts), key
            assert ours.histograms[key].counts == pytest.approx(histogram.counts, abs=1), key
        added = ours.tables.keys() ^ theirs.tables.keys()
        assert added <= {"rollout_batch/obs_by_dimension", "rollout_batch/action_by_dimension"} or not words
        for key in ours.tables.keys() & theirs.tables.keys():
            for row, wanted in zip(ours.tables[key].rows, theirs.tables[key].rows, strict=True):
                assert list(row) == [
                    pytest.approx(cell, rel=rel, abs=rel) if isinstance(cell, float) else cell
                    for cell in wanted
                ]


@pytest.fixture(scope="module")
def monitor():
    return own_loop.make_monitor()


@pytest.mark.heavy
@pytest.mark.parametrize("resumed", [False, True])
def test_a_released_program_logs_what_it_logged_and_resumes_from_its_carry(monitor, resumed):
    folder, memory = STORED / "format_1_own_loop", MemoryLogger()
    with Reporter(monitor, [memory]) as reporter:
        own_loop.run(reporter, (folder / "carry.msgpack").read_bytes() if resumed else None)
    expected = list(read_jsonl(folder / "metrics.jsonl"))
    assert len({alarm.name for record in expected for alarm in record.alarms}) == 8
    if resumed:  # a table is sent with a reporter's first record and at its end
        expected = expected[2:]
        memory.records[0].tables.clear()
    assert_same_records(memory.records, expected, rel=2e-5, words=True)


@pytest.mark.heavy
@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_run_with_everything_on_goes_on_as_it_did_in_its_release(version, tmp_path):
    folder = shutil.copytree(STORED / f"format_{version}_training", tmp_path / "run")
    result = training.fit(folder, 2 * training.HALF, resume=folder / "checkpoints")
    found, expected = (list(read_jsonl(folder / name)) for name in ("metrics.jsonl", "resumed.jsonl"))
    assert_same_records(found, expected, rel=2e-3, words=False)
    # The latched alarm stays quiet, and those that were waiting out their patience fire on time.
    fired = {(alarm.name, record.step) for record in found for alarm in record.alarms}
    assert fired == {("kl_spike", 300), ("critic_explains_nothing", 1500), ("vanishing_gradients", 1500)}
    assert (result.scalars["episode/total"], result.scalars["episode/length/min"]) == (8, 200)
    assert result.scalars["effort"] > 1000


def test_a_stored_profile_opens_whole(tmp_path):
    training.profile().write(tmp_path / "today.jsonl")
    stored = list(read_profile(STORED / "format_1_training/profile.jsonl"))
    assert (len(stored), stored) == (18, list(read_profile(tmp_path / "today.jsonl")))


@pytest.mark.heavy
def test_a_stored_run_of_one_seed_resumes(tmp_path):
    folder = shutil.copytree(STORED / "format_1", tmp_path / "run")
    before = list(read_jsonl(folder / "metrics.jsonl"))
    assert [(record.step, record.scalars["episode/total"]) for record in before] == [
        (600, 0),
        (1200, 0),
        (1800, 8),
    ]
    assert sum(before[-1].histograms["episode/return"].counts) == 8

    result = Trainer(
        make("pendulum"),
        tiny_config(6, hidden_sizes=(4,), rollout_length=75, learning_rate_schedule="constant"),
        loggers=[JsonlLogger(folder / "metrics.jsonl")],
        callbacks=[
            MetricsCallback("episodes,health", histograms=True),
            CheckpointCallback(folder / "checkpoints"),
        ],
    ).fit(resume=folder / "checkpoints")
    # The episodes that were open at the checkpoint end at their full length.
    assert (result.scalars["episode/total"], result.scalars["episode/length/min"]) == (16, 200)
    after = list(read_jsonl(folder / "metrics.jsonl"))
    assert (after[:3], [record.step for record in after[3:]]) == (before, [2400, 3000, result.step])
    assert result.step == 3600


if __name__ == "__main__":
    folder = STORED / f"format_{checkpoint_store.FORMAT_VERSION}_training"
    output_of(python(ROOT / "tests/released/training.py", folder))
    (folder / "profile.jsonl").unlink()  # profiles have versions of their own
