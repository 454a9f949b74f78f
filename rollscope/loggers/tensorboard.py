"""The TensorBoard logger: which folder each record goes to."""

import importlib
import os
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from rollscope.core.errors import InputError
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Record
from rollscope.core.wording import encodable
from rollscope.loggers.files import Claim, already_holds_a_run, local_path, make_writable
from rollscope.loggers.glossary import BOUNDS
from rollscope.loggers.names import HEADLINES, SUMMARY_NAME, RunName, main_run, shortened

if TYPE_CHECKING:
    from rollscope.loggers.tensorboard_run import TensorBoardRun

Intervals = Literal["all", "overview"]


class TensorBoardLogger(Logger):
    """Writes event files to `logdir`, or with several seeds to `seed_<i>/` and `summary/` under it.

    In a sweep, each group has such a folder of its own, which is named by its settings.

    Args:
        intervals: With `"overview"`, a summary has `ci_low` and `ci_high` only for the charts that have a
            band. TensorBoard makes a chart of each bound.
    """

    def __init__(self, logdir: str | os.PathLike[str], *, intervals: Intervals = "all") -> None:
        if intervals not in ("all", "overview"):
            raise InputError(f"`intervals` must be 'all' or 'overview', not {intervals!r}.")
        self._logdir, self._intervals = local_path(logdir), intervals
        self._runs: dict[RunName, TensorBoardRun] = {}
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
        name = RunName.of(record)
        if name not in self._runs:
            from rollscope.loggers.tensorboard_run import TensorBoardRun

            if self._info is None:
                raise RuntimeError("TensorBoardLogger.write needs start first.")
            folder = self._logdir / shortened(quote(encodable(name.group), safe="=,+() "), 200) / name.member
            # HParams has one row for a group, in which any one seed would be misleading.
            own = {key: value for key, value in record.settings.items() if key != "seed" or not name.member}
            info = replace(self._info, config={**self._info.config, **own})
            run = TensorBoardRun(folder, info, name)
            self._opened.callback(run.close)
            self._runs[name] = run
        if self._intervals == "overview" and name.member == SUMMARY_NAME:
            record = replace(record, scalars=_without_minor_bounds(record.scalars))
        self._runs[name].write(record)

    def write_diagnosis(self, text: str, step: int, group: str) -> None:
        if run := main_run(self._runs, group):
            run.write_diagnosis(text, step)

    def close(self) -> None:
        self._info, self._runs = None, {}
        self._opened.close()

    def _holds_a_run(self) -> bool:
        members = ("", "seed_*/", f"{SUMMARY_NAME}/")
        patterns = [f"{group}{member}*tfevents*" for group in ("", "*=*/") for member in members]
        return any(file.stat().st_size for pattern in patterns for file in self._logdir.glob(pattern))


def _without_minor_bounds(scalars: dict[str, float]) -> dict[str, float]:
    return {
        key: value
        for key, value in scalars.items()
        if not key.endswith(BOUNDS) or key.rpartition("/")[0] in HEADLINES
    }
