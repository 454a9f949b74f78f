"""The layout of a `--logdir`."""

import os
import shlex
from pathlib import Path

from rollscope.core.logger import Logger
from rollscope.loggers.files import local_path
from rollscope.loggers.jsonl import JsonlLogger
from rollscope.loggers.tensorboard import Intervals, TensorBoardLogger
from rollscope.loggers.wandb import WandbLogger


def loggers_in(
    logdir: str | os.PathLike[str], *, project: str = "rollscope", intervals: Intervals = "overview"
) -> list[Logger]:
    """Make loggers that write `tensorboard/`, `metrics.jsonl` and `wandb/` under `logdir`."""
    folder = local_path(logdir)
    return [
        TensorBoardLogger(folder / "tensorboard", intervals=intervals),
        JsonlLogger(folder / "metrics.jsonl"),
        WandbLogger(project=project, dir=folder, name=folder.name),
    ]


def how_to_open(logdir: str | os.PathLike[str]) -> str:
    """Give the commands that show the results, ready to paste into a shell."""
    folder = Path(logdir).expanduser()
    line = f"Open the results: tensorboard --logdir {shlex.quote(str(folder / 'tensorboard'))}"
    if any(folder.glob("wandb/offline-run-*")):
        line += f"\nUpload them to wandb: wandb sync {shlex.quote(str(folder / 'wandb'))}/offline-run-*"
    return line
