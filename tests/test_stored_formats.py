"""What a release stored opens in every later one. Running this module stores a new format version."""

import shutil
from pathlib import Path

import pytest

from rollscope import MetricsCallback, Trainer
from rollscope.callbacks import CheckpointCallback, checkpoint_store
from rollscope.envs import make
from rollscope.loggers import JsonlLogger, read_jsonl
from tests.helpers import tiny_config

STORED = Path(__file__).with_name("stored")


def fit(folder, updates, resume=None):
    callbacks = [
        MetricsCallback("episodes,health", histograms=True),
        CheckpointCallback(folder / "checkpoints"),
    ]
    config = tiny_config(updates, hidden_sizes=(4,), rollout_length=75, learning_rate_schedule="constant")
    trainer = Trainer(
        make("pendulum"), config, loggers=[JsonlLogger(folder / "metrics.jsonl")], callbacks=callbacks
    )
    return trainer.fit(resume=resume)


@pytest.mark.filterwarnings("error:The checkpoint has no fitting state")
@pytest.mark.parametrize("version", range(1, checkpoint_store.FORMAT_VERSION + 1))
def test_a_stored_run_resumes(version, tmp_path):
    folder = shutil.copytree(STORED / f"format_{version}", tmp_path / "run")
    before = list(read_jsonl(folder / "metrics.jsonl"))
    assert [(record.step, record.scalars["episode/total"]) for record in before] == [
        (600, 0),
        (1200, 0),
        (1800, 8),
    ]
    assert sum(before[-1].histograms["episode/return"].counts) == 8

    result = fit(folder, updates=6, resume=folder / "checkpoints")
    # The episodes that were open at the checkpoint end at their full length.
    assert (result.step, result.scalars["episode/total"], result.scalars["episode/length/min"]) == (
        3600,
        16,
        200,
    )
    assert list(read_jsonl(folder / "metrics.jsonl"))[:3] == before


if __name__ == "__main__":
    fit(STORED / f"format_{checkpoint_store.FORMAT_VERSION}", updates=3)
    for marker in STORED.rglob("commit_success.txt"):
        marker.write_text("")  # orbax notes the absolute path there
