"""`rollscope train` as a cluster runs it."""

import os
import random
import shutil
import signal
import time

import pytest

from rollscope import Callback
from rollscope.callbacks.trainer import checkpoint_store
from rollscope.cli import main
from rollscope.cli import train as command
from rollscope.loggers import read_jsonl
from tests.helpers import curves, output_of, python
from tests.readback import read_tensorboard

TINY = "train --num-envs 8 --rollout-length 16 --hidden-sizes 8 --level episodes,losses --resume".split()  # noqa: SIM905


@pytest.mark.heavy
def test_a_job_that_has_no_checkpoint_yet_starts_afresh(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    flags, folder = [*TINY, "--total-steps", "256", "--logdir", "~/r"], tmp_path / "r"
    assert main(flags) == 0
    first = curves(read_jsonl(folder / "metrics.jsonl"))
    shutil.rmtree(folder / "checkpoints")
    assert main(flags) == main(flags) == 0
    records = read_jsonl(folder / "metrics.jsonl")
    assert (curves(records), [record.step for record in records]) == (first, [128, 256])
    assert read_tensorboard(folder / "tensorboard").steps("losses/actor/mean") == [128, 256]
    assert caplog.text.count("no checkpoint yet") == 2
    assert not (tmp_path / "~").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("fault", ["deleted", "full"])
def test_a_run_whose_results_are_lost_says_so_and_fails(tmp_path, fault, monkeypatch, capsys):
    class Sabotage(Callback):
        def on_report(self, record, reporter):
            if fault == "deleted":
                shutil.rmtree(tmp_path / "run", ignore_errors=True)

    def sabotaged(*arguments, build=command._trainer):
        trainer = build(*arguments)
        trainer.add_callback(Sabotage())
        return trainer

    def full(*_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(command, "_trainer", sabotaged)
    if fault == "full":
        monkeypatch.setattr(checkpoint_store, "save", full)
    assert main([*TINY, "--total-steps", "256", "--logdir", str(tmp_path / "run")]) == 1
    words = {"deleted": "its metrics are lost", "full": "its last checkpoint could not be saved"}
    assert words[fault] in capsys.readouterr().err


@pytest.mark.slow
def test_a_job_killed_twenty_times_ends_as_an_unbroken_one(tmp_path):
    def flags(name, updates_per_checkpoint=400):
        steps = ["--total-steps", str(128 * 400), "--checkpoint-every", str(128 * updates_per_checkpoint)]
        return [*TINY, *steps, "--logdir", str(tmp_path / name)]

    def size_of_log():
        return log.stat().st_size if log.exists() else 0

    def last_saved():
        return checkpoint_store.saved_steps(log.parent / "checkpoints")[-1:]

    assert main(flags("unbroken")) == 0
    rng, log, reached = random.Random(0), tmp_path / "killed/metrics.jsonl", set()
    # A kill falls into the start, just after the log has opened, or among updates and checkpoints.
    for progress in [None, size_of_log, last_saved, last_saved] * 5:
        before, process = progress and progress(), python("-m", "rollscope", *flags("killed", 4))
        while progress and progress() == before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.3 if progress else 6))
        process.kill()
        output_of(process, -signal.SIGKILL)
        reached.update(last_saved())
    assert main(flags("killed")) == 0
    assert len(reached) >= 10
    records, expected = read_jsonl(log), read_jsonl(tmp_path / "unbroken/metrics.jsonl")
    assert (curves(records), len(records)) == (curves(expected), len(expected))
    boards = [read_tensorboard(tmp_path / name / "tensorboard") for name in ("killed", "unbroken")]
    assert boards[0].scalars["losses/critic/mean"] == boards[1].scalars["losses/critic/mean"]
