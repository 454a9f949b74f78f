"""The TensorBoard logger: which folder each record goes to."""

import importlib
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Record
from rollscope.loggers.files import Claim, already_holds_a_run, local_path, make_writable
from rollscope.loggers.names import SUMMARY_NAME, main_run, run_name

if TYPE_CHECKING:
    from rollscope.loggers.tensorboard_run import TensorBoardRun


class TensorBoardLogger(Logger):
    """Writes event files to `logdir`, or with several seeds to `seed_<i>/` and `summary/` under it."""

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self._logdir = local_path(logdir)
        self._runs: dict[str, TensorBoardRun] = {}
        self._opened = ExitStack()
        self._info: RunInfo | None = None

    def start(self, info: RunInfo) -> None:
        make_writable(self._logdir)
        with ExitStack() as opened:
            opened.callback(Claim(self._logdir).release)
            if info.resume_step is None and self._holds_a_run():
                raise already_holds_a_run(self._logdir)
            # In the worker, this import would hold the GIL during the first updates.
            importlib.import_module("rollscope.loggers.tensorboard_run")
            self._info, self._opened = info, opened.pop_all()

    def write(self, record: Record) -> None:
        name = run_name(record)
        if name not in self._runs:
            from rollscope.loggers.tensorboard_run import TensorBoardRun

            if self._info is None:
                raise RuntimeError("TensorBoardLogger.write needs start first.")
            run = TensorBoardRun(self._logdir / name, self._info, has_intervals=name == SUMMARY_NAME)
            self._opened.callback(run.close)
            self._runs[name] = run
        self._runs[name].write(record)

    def write_diagnosis(self, text: str, step: int) -> None:
        if run := main_run(self._runs):
            run.write_diagnosis(text, step)

    def close(self) -> None:
        self._info, self._runs = None, {}
        self._opened.close()

    def _holds_a_run(self) -> bool:
        patterns = (f"{folder}*tfevents*" for folder in ("", "seed_*/", f"{SUMMARY_NAME}/"))
        return any(file.stat().st_size for pattern in patterns for file in self._logdir.glob(pattern))
