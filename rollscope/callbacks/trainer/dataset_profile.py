"""Log a dataset's reward profile beside the curves of the run that trains on it."""

from collections.abc import Iterable
from os import PathLike

from rollscope.core.callback import Callback, Host
from rollscope.core.records import Record
from rollscope.datasets import ProfileConfig, RewardProfile, profile_rewards
from rollscope.datasets.profile.report import MAX_TABLE_ROWS

Path = str | PathLike[str]


class DatasetProfileCallback(Callback):
    """Adds the profile to the run's first report. Files are read at once, so a bad one fails early.

    Args:
        rollouts: Rollout files as `profile_rewards` takes them, or a finished profile.
        max_rows: The most rows that the per-task table shows.
        transcripts: How many sample conversations to log. By default no text of the dataset is sent.
    """

    def __init__(
        self,
        rollouts: Path | Iterable[Path] | RewardProfile,
        tasks: Path | None = None,
        config: ProfileConfig | None = None,
        *,
        prefix: str = "profile",
        max_rows: int = MAX_TABLE_ROWS,
        transcripts: int = 0,
    ) -> None:
        # One worker: a process that has loaded JAX must not fork, and spawning would rerun the user's script.
        if not isinstance(rollouts, RewardProfile):
            rollouts = profile_rewards(rollouts, tasks, config, workers=1)
        self._report = rollouts.report(prefix=prefix, max_rows=max_rows, transcripts=transcripts)
        self._sent = False

    def on_start(self, reporter: Host) -> None:
        self._sent = reporter.step > 0  # a resumed run has it already

    def on_report(self, record: Record, reporter: Host) -> None:
        if not self._sent:
            record.add(self._report)
            self._sent = True

    def on_end(self, reporter: Host) -> None:
        if not self._sent:
            reporter.log({})
