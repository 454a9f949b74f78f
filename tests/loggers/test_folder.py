import shlex

from rollscope.core.host.delivery import Delivery
from rollscope.core.records import Record
from rollscope.loggers import RunInfo
from rollscope.loggers.folder import how_to_open, loggers_in
from tests.readback import read_wandb


def test_the_layout_and_the_commands_that_open_it(tmp_path):
    logdir = tmp_path / "my run"
    with Delivery(loggers_in(logdir, project="ppo"), RunInfo()) as delivery:
        delivery.send(Record(1, {"x": 1.0}))
    assert {path.name for path in logdir.iterdir()} == {"tensorboard", "wandb", "metrics.jsonl"}
    assert (read_wandb(logdir).project, read_wandb(logdir).name) == ("ppo", "my run")
    assert {f"{logdir}/tensorboard", f"{logdir}/wandb/offline-run-*"} < set(shlex.split(how_to_open(logdir)))
