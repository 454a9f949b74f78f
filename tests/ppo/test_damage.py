"""Checkpoints whose files were emptied, changed or deleted."""

import shutil

import numpy as np
import pytest

from rollscope import InputError, MetricsCallback
from rollscope.callbacks import CheckpointCallback
from rollscope.callbacks.trainer.checkpoint_store import Checkpoint, load, save, saved_steps
from tests.helpers import curves, tiny_config, train

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def values(step):
    return np.random.default_rng(step).random(2000)


def store(folder, step, score=None, keep=3):
    save(folder, step, Checkpoint({"x": values(step), "n": np.int32(step)}, {}), score, keep)


def files_in(folder):
    return sorted(file for file in folder.rglob("*") if file.is_file())


def flip_a_bit(file):
    data = bytearray(file.read_bytes() or b" ")
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [lambda file: file.write_bytes(b""), lambda file: file.unlink(), flip_a_bit]
)
def test_each_file_damaged_in_turn_gives_right_values_or_the_one_before(tmp_path, damage, caplog):
    store(tmp_path, 30), store(tmp_path, 40)
    found = []
    for file in files_in(tmp_path / "40"):
        whole = file.read_bytes()
        damage(file)
        caplog.clear()
        arrays = list(load(tmp_path).arrays.values())
        found.append(step := int(arrays[1]))
        np.testing.assert_array_equal(arrays[0], values(step))
        assert ("Trying the one of step 30" in caplog.text) == (step == 30)
        file.write_bytes(whole)
    assert set(found) == {30, 40}


def test_a_damaged_or_half_deleted_old_one_blocks_nothing_and_is_pruned(tmp_path):
    for step, score in ((10, 5), (20, 1), (30, 9), (40, 2)):
        store(tmp_path, step, score, keep=4)
    shutil.rmtree(tmp_path / "20/metrics")
    for file in files_in(tmp_path / "30"):
        file.write_bytes(b"")
    (tmp_path / "45.orbax-checkpoint-tmp").mkdir()
    assert (load(tmp_path).arrays["n"], load(tmp_path, best=True).arrays["n"]) == (40, 10)
    store(tmp_path, 50, keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "40", "50"]


@pytest.mark.heavy
def test_a_run_goes_on_from_before_a_damaged_checkpoint_and_keeps_it(tmp_path):
    def fit():
        callbacks = MetricsCallback("losses"), CheckpointCallback(tmp_path, 256)
        return train(*callbacks, config=tiny_config(4), resume=tmp_path)[1]

    unbroken = fit()
    shutil.rmtree(tmp_path / "512/arrays")
    assert curves(fit()) == curves(unbroken[2:]) != {}
    assert (saved_steps(tmp_path), len(list(tmp_path.glob("512.*.damaged")))) == ([256, 512], 1)
    for step in (256, 512):
        shutil.rmtree(tmp_path / f"{step}/meta")
    with pytest.raises(InputError, match="256 cannot be read"):
        fit()
