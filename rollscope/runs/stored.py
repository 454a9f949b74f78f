"""Finds and opens the runs that `JsonlLogger` stored."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rollscope.core.errors import InputError
from rollscope.core.wording import printable
from rollscope.diagnosis.findings.history import Histories
from rollscope.loggers.jsonl_reader import read_with_config, record_of

_FILE = "metrics.jsonl"
_HINT = "JsonlLogger and --logdir write one."


def read_run(path: Path) -> tuple[Histories, dict[str, Any]]:
    """The histories and the hyperparameters of the run in a folder or a file."""
    try:
        file = _file_of(path.expanduser())
        records, config = read_with_config(file, record_of)
        histories = Histories()
        for record in records:
            histories.add(record)
        if not histories.groups:
            raise InputError(f"{file} holds no whole record: the run ended before its first report.")
    except InputError as error:  # it quotes paths and the file's own text
        raise InputError(printable(str(error))) from None
    return histories, config


def files_under(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file that is named, and every run's file at any depth in a folder, once."""
    files: dict[Path, None] = {}
    for path in (Path(path).expanduser() for path in paths):
        found = sorted(path.rglob(_FILE)) if os.path.isdir(path) else [path]  # noqa: PTH112
        if not found:
            raise InputError(f"{path} holds no run, as there is no {_FILE} in or under it. {_HINT}")
        files.update(dict.fromkeys(file.resolve() for file in found))
    if not files:
        raise InputError("Name at least one run, or a folder of runs.")
    return list(files)


def names_of(files: list[Path]) -> list[str]:
    """A run's folder, or its file if that has a name of its own, from the folder that all of them share."""
    places = [file.parent if file.name == _FILE else file for file in files]
    shared = Path(os.path.commonpath(places))
    return [place.relative_to(shared.parent if shared in places else shared).as_posix() for place in places]


def _file_of(path: Path) -> Path:
    # Unlike pathlib's, these tests do not raise for a folder that is closed to us. Opening the file says so.
    if not os.path.isdir(path):  # noqa: PTH112
        return path
    if os.path.exists(path / _FILE):  # noqa: PTH110
        return path / _FILE
    inside = min(path.glob(f"*/{_FILE}"), default=None)
    hint = f"Name one run, such as {inside.parent}." if inside else _HINT
    raise InputError(f"{path} holds no run, as it has no {_FILE}. {hint}")
