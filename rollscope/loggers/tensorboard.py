"""The TensorBoard logger: which folder each record goes to."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from rollscope.core.errors import InputError
from rollscope.core.logger import Outcome, RunInfo
from rollscope.core.records import SUMMARY_RUN, Record
from rollscope.core.wording import encodable
from rollscope.loggers.files import Claim, already_holds_a_run, local_path, make_writable
from rollscope.loggers.glossary import BOUNDS
from rollscope.loggers.trackers import BOUND_NAMES, HEADLINES, RANKING_NAME, RunName, TrackerLogger, shortened

if TYPE_CHECKING:
    from rollscope.loggers.tensorboard_run import TensorBoardRun

Intervals = Literal["all", "overview"]


class TensorBoardLogger(TrackerLogger["TensorBoardRun"]):
    """Writes event files to `logdir`, or with several seeds to `seed_<i>/` and `summary/` under it.

    In a sweep, each group has such a folder of its own, which is named by its settings.

    Args:
        intervals: By default, the headline keys have their intervals, in `ci_low/` and `ci_high/`. With
            `"all"`, the summary has `<key>/ci_low` and `<key>/ci_high` for every key, each as a chart.
    """

    def __init__(self, logdir: str | os.PathLike[str], *, intervals: Intervals = "overview") -> None:
        if intervals not in ("all", "overview"):
            raise InputError(f"`intervals` must be 'all' or 'overview', not {intervals!r}.")
        super().__init__()
        self._logdir, self._intervals = local_path(logdir), intervals

    def start(self, info: RunInfo) -> None:
        # In the worker, this import would hold the GIL during the first updates.
        from rollscope.loggers.tensorboard_run import TensorBoardRun

        make_writable(self._logdir)
        with ExitStack() as opened:
            opened.callback(Claim(self._logdir).release)
            if info.resume_step is None and self._holds_a_run():
                raise already_holds_a_run(self._logdir)
            self._opened, self._new_run = opened.pop_all(), TensorBoardRun
        super().start(info)

    def write(self, record: Record) -> None:
        if self._intervals == "overview" and record.run == SUMMARY_RUN:
            # As runs of their own, the bounds are lines beside their value, and no charts.
            values = record.scalars
            for bound in BOUND_NAMES:
                if ends := {key: values[f"{key}/{bound}"] for key in HEADLINES if f"{key}/{bound}" in values}:
                    self._run(RunName(record.group, bound), {}).write(Record(record.step, ends))
            record = replace(record, scalars={key: values[key] for key in values if not key.endswith(BOUNDS)})
        super().write(record)

    def write_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        super().write_outcomes(outcomes)
        if len(outcomes) > 1:
            self._run(RunName("", RANKING_NAME), {}).write_ranking(outcomes)

    def _open(self, name: RunName, info: RunInfo, settings: Mapping[str, object]) -> "TensorBoardRun":
        folder = self._logdir / shortened(quote(encodable(name.group), safe="=,+() "), 200) / name.member
        run = self._new_run(folder, replace(info, config={**info.config, **settings}), name)
        self._opened.callback(run.close)
        return run

    def _holds_a_run(self) -> bool:
        members = ("", "seed_*/", "summary/")
        patterns = [f"{group}{member}*tfevents*" for group in ("", "*=*/") for member in members]
        return any(file.stat().st_size for pattern in patterns for file in self._logdir.glob(pattern))
