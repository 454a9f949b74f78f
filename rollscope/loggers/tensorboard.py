"""The TensorBoard logger: which folder each record goes to."""

import importlib
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from rollscope.core.errors import InputError
from rollscope.core.logger import Logger, Outcome, RunInfo
from rollscope.core.records import Record
from rollscope.core.wording import encodable
from rollscope.loggers.files import Claim, already_holds_a_run, local_path, make_writable
from rollscope.loggers.glossary import BOUNDS
from rollscope.loggers.names import (
    BOUND_NAMES,
    HEADLINES,
    RANKING_NAME,
    SUMMARY_NAME,
    RunName,
    main_run,
    shortened,
)

if TYPE_CHECKING:
    from rollscope.loggers.tensorboard_run import TensorBoardRun

Intervals = Literal["all", "overview"]


class TensorBoardLogger(Logger):
    """Writes event files to `logdir`, or with several seeds to `seed_<i>/` and `summary/` under it.

    In a sweep, each group has such a folder of its own, which is named by its settings.

    Args:
        intervals: By default, the headline keys have their intervals, in `ci_low/` and `ci_high/`. With
            `"all"`, the summary has `<key>/ci_low` and `<key>/ci_high` for every key, each as a chart.
    """

    def __init__(self, logdir: str | os.PathLike[str], *, intervals: Intervals = "overview") -> None:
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
        name, scalars = RunName.of(record), record.scalars
        if self._intervals == "overview" and name.member == SUMMARY_NAME:
            # As runs of their own, the bounds are lines beside their value, and no charts.
            for bound in BOUND_NAMES:
                if ends := {
                    key: scalars[f"{key}/{bound}"] for key in HEADLINES if f"{key}/{bound}" in scalars
                }:
                    self._run(RunName(name.group, bound), {}).write(Record(record.step, ends))
            record = replace(
                record, scalars={key: scalars[key] for key in scalars if not key.endswith(BOUNDS)}
            )
        self._run(name, record.settings).write(record)

    def write_diagnosis(self, text: str, step: int, group: str) -> None:
        if run := main_run(self._runs, group):
            run.write_diagnosis(text, step)

    def write_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if run := main_run(self._runs, outcome.group):
                run.write_outcome(outcome)
        if len(outcomes) > 1:
            self._run(RunName("", RANKING_NAME), {}).write_ranking(outcomes)

    def flush(self) -> None:
        for run in self._runs.values():
            run.flush()

    def close(self) -> None:
        self._info, self._runs = None, {}
        self._opened.close()

    def _run(self, name: RunName, settings: Mapping[str, object]) -> "TensorBoardRun":
        if name not in self._runs:
            from rollscope.loggers.tensorboard_run import TensorBoardRun

            if self._info is None:
                raise RuntimeError("TensorBoardLogger.write needs start first.")
            folder = self._logdir / shortened(quote(encodable(name.group), safe="=,+() "), 200) / name.member
            info = replace(self._info, config={**self._info.config, **settings})
            self._runs[name] = TensorBoardRun(folder, info, name)
            self._opened.callback(self._runs[name].close)
        return self._runs[name]

    def _holds_a_run(self) -> bool:
        members = ("", "seed_*/", f"{SUMMARY_NAME}/")
        patterns = [f"{group}{member}*tfevents*" for group in ("", "*=*/") for member in members]
        return any(file.stat().st_size for pattern in patterns for file in self._logdir.glob(pattern))
