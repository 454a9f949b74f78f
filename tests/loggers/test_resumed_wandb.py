"""A wandb run's summary after a resume, offline and as a server gets it."""

import shutil

import pytest

from rollscope.core.host.delivery import Delivery
from rollscope.core.records import Record
from rollscope.loggers import RunInfo, WandbLogger
from tests.helpers import output_of, python
from tests.loggers.wandb_server import WandbServer
from tests.readback import read_wandb

pytestmark = pytest.mark.heavy

RETURN = "episode/return/mean"


def log(folder, returns, resume_step=None, ending=None, **config):
    with Delivery([WandbLogger(dir=folder)], RunInfo(config, id="abc", resume_step=resume_step)) as delivery:
        for step, value in returns.items():
            delivery.send(Record(step, {RETURN: value}))
        delivery.ending = ending
    assert delivery.dropped == 0


def test_the_best_return_outlasts_a_resume_unless_that_voids_it(tmp_path):
    log(tmp_path, {100: 500.0, 300: 900.0}, ending="interrupted", total_steps=300)
    log(tmp_path, {200: 10.0}, resume_step=100, total_steps=200)
    run = read_wandb(tmp_path)
    assert [run.summary[key] for key in (f"best/{RETURN}", RETURN, "ending")] == [500, 10, "finished"]
    assert run.config == {"total_steps": 200}
    log(tmp_path, {300: 600.0, 400: 20.0}, resume_step=200)
    assert read_wandb(tmp_path).summary[f"best/{RETURN}"] == 600


def test_a_best_that_cannot_be_known_is_not_claimed(tmp_path):
    log(tmp_path, {100: 500.0})
    shutil.rmtree(tmp_path / "wandb/rollscope")
    log(tmp_path, {200: 10.0}, resume_step=100)
    log(tmp_path, {300: 5.0}, resume_step=200)
    summary = read_wandb(tmp_path).summary
    assert (summary[f"best/{RETURN}"], summary[f"best_since_resume/{RETURN}"]) == (500, 10)


@pytest.mark.slow
def test_a_server_gets_the_best_and_the_last_from_a_sync(tmp_path):
    log(tmp_path, {100: 500.0})
    log(tmp_path, {200: 10.0}, resume_step=100)
    server = WandbServer()
    try:
        for part in sorted(tmp_path.glob("wandb/offline-run-*"), key=lambda path: path.stat().st_mtime_ns):
            output_of(python("-m", "wandb", "sync", part, cwd=tmp_path, **server.environment), timeout=100)
    finally:
        server.stop()
    assert (server.summaries["abc"][f"best/{RETURN}"], server.summaries["abc"][RETURN]) == (500, 10)
