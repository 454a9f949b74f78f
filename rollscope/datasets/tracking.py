"""Send a profile to the trackers."""

from collections.abc import Iterable, Mapping

from rollscope.core.host.delivery import Delivery
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Record
from rollscope.datasets.profile import RewardProfile
from rollscope.datasets.report import MAX_TABLE_ROWS, Report


def log_profile(
    profile: RewardProfile,
    loggers: Iterable[Logger],
    *,
    step: int = 0,
    max_rows: int = MAX_TABLE_ROWS,
    transcripts: int = 0,
) -> None:
    """Start the loggers, write `profile.report(...)` to them as a run of its own, and close them.

    To put a profile in a training run, use `DatasetProfileCallback` instead.
    """
    report = profile.report(max_rows=max_rows, transcripts=transcripts)
    log_report(report, loggers, profile.config.model_dump(mode="json"), step)


def log_report(
    report: Report, loggers: Iterable[Logger], config: Mapping[str, object], step: int = 0
) -> None:
    with Delivery(loggers, RunInfo(config=config)) as delivery:
        delivery.send(Record(step).add(report))
