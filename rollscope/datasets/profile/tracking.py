"""Send a profile to the trackers."""

import re
from collections.abc import Iterable, Mapping

from rollscope.core.host.delivery import Delivery
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Record, Table
from rollscope.datasets.profile.report import MAX_TABLE_ROWS, Report
from rollscope.datasets.profile.rewards import RewardProfile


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


def send_curves(profile: RewardProfile, delivery: Delivery, *, after: int = -1, transcripts: int = 0) -> None:
    """Send the steps past `after`. What only the whole profile has, such as its tables, goes with the last.

    A profile without steps is one point.
    """
    whole, points = profile.report(transcripts=transcripts), profile.curves()
    for step, report in points[:-1]:
        if step > after:
            delivery.send(Record(step).add(report))
    step, last = points[-1] if points else (max(after, 0), whole)
    on_curves = {key for _, report in points for key in report}
    # The interval of a pooled figure is not that of its last step.
    rest = {key: value for key, value in whole.items() if re.sub("_(low|high)$", "", key) not in on_curves}
    values = last | rest if step > after else rest | {k: v for k, v in last.items() if isinstance(v, Table)}
    delivery.send(Record(step).add(values))


def log_report(
    report: Report, loggers: Iterable[Logger], config: Mapping[str, object], step: int = 0
) -> None:
    with Delivery(loggers, RunInfo(config=config)) as delivery:
        delivery.send(Record(step).add(report))
