"""Opens a run that `JsonlLogger` stored."""

import os
from pathlib import Path
from typing import Any

from rollscope.core.errors import InputError
from rollscope.datasets.wording import printable
from rollscope.loggers.jsonl import read_with_config
from rollscope.runs.history import Histories

_FILE = "metrics.jsonl"


def read_run(path: Path) -> tuple[Histories, dict[str, Any]]:
    """The histories and the hyperparameters of the run in a folder or a file."""
    try:
        file = _file_of(path.expanduser())
        records, config = read_with_config(file)
        histories = Histories()
        for record in records:
            histories.add(record)
        if not histories.groups:
            raise InputError(f"{file} holds no whole record: the run ended before its first report.")
    except InputError as error:  # it quotes paths and the file's own text
        raise InputError(printable(str(error))) from None
    return histories, config


def _file_of(path: Path) -> Path:
    # Unlike pathlib's, these tests do not raise for a folder that is closed to us. Opening the file says so.
    if not os.path.isdir(path):  # noqa: PTH112
        return path
    if os.path.exists(path / _FILE):  # noqa: PTH110
        return path / _FILE
    inside = min(path.glob(f"*/{_FILE}"), default=None)
    hint = f"Name one run, such as {inside.parent}." if inside else "JsonlLogger and --logdir write one."
    raise InputError(f"{path} holds no run, as it has no {_FILE}. {hint}")
