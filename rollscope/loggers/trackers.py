"""What the loggers of TensorBoard, wandb and MLflow share: a run for each seed, and names for its series."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from rollscope.core.logger import Ending, Logger, Outcome, RunInfo
from rollscope.core.records import SUMMARY_RUN, Record, seed_of
from rollscope.core.wording import encodable

HEADLINES = {
    "episode/return/mean": "return",
    "eval/episode/return/mean": "eval return",
    "losses/actor/mean": "actor loss",
    "losses/critic/mean": "critic loss",
    "policy/approx_kl/mean": "KL",
    "policy/entropy/mean": "entropy",
    "critic/explained_variance": "explained variance",
    "throughput/train_sps": "steps/s",
}
"""The keys on a run's first screen, with their short labels."""

SUMMARY_MEMBERS = SUMMARY_NAME, RANKING_NAME, *BOUND_NAMES = "summary", "ranking", "ci_low", "ci_high"
"""The runs that are no seeds. Only TensorBoard has the last three."""

OWN_EVENTS = ".rollscope"
"""How the names of our event files end."""

DIAGNOSIS_KEY = "diagnosis"
SCORE_KEY = "final_score"


class RunName(NamedTuple):
    """A group and a `member`, such as `seed_<i>` or `summary`. Both are empty for a lone run."""

    group: str = ""
    member: str = ""

    @classmethod
    def of(cls, record: Record) -> Self:
        seed = seed_of(record)
        member = SUMMARY_NAME if record.run == SUMMARY_RUN else "" if seed is None else f"seed_{seed}"
        return cls(record.group, member)

    def joined(self, separator: str) -> str:
        return encodable(separator.join(filter(None, self)))


class TrackerRun(Protocol):
    def write(self, record: Record) -> None: ...
    def write_diagnosis(self, text: str, step: int) -> None: ...
    def write_outcome(self, outcome: Outcome) -> None: ...
    def flush(self) -> None: ...


Run = TypeVar("Run", bound=TrackerRun)


class TrackerLogger(Logger, Generic[Run]):
    """Sends each record to the run of its seed or summary, which opens with its first record.

    A subclass defines `_open`, and puts whatever it opens on the stack `_opened`, which `close` unwinds.
    """

    def __init__(self) -> None:
        self._runs: dict[RunName, Run] = {}
        self._opened = ExitStack()
        self._info: RunInfo | None = None
        self._ending: Ending = "finished"

    def start(self, info: RunInfo) -> None:
        self._info, self._ending, self.lost = info, "finished", 0

    def write(self, record: Record) -> None:
        self._run(RunName.of(record), record.settings).write(record)

    def write_diagnosis(self, text: str, step: int, group: str) -> None:
        if run := self._main_run(group):
            run.write_diagnosis(text, step)

    def write_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if run := self._main_run(outcome.group):
                run.write_outcome(outcome)

    def write_ending(self, ending: Ending) -> None:
        self._ending = ending

    def flush(self) -> None:
        with ExitStack() as each_in_turn:  # so that one run's error does not pass over the others
            for run in self._runs.values():
                each_in_turn.callback(run.flush)

    def close(self) -> None:
        self._info, self._runs = None, {}
        self._opened.close()

    def _open(self, name: RunName, info: RunInfo, settings: Mapping[str, object]) -> Run:
        """Open a run, whose own `settings` override those of `info.config`."""
        raise NotImplementedError

    def _run(self, name: RunName, settings: Mapping[str, object]) -> Run:
        if self._info is None:
            raise RuntimeError(f"{type(self).__name__}.write needs start first.")
        if name not in self._runs:
            self._runs[name] = self._open(name, self._info, settings)
        return self._runs[name]

    def _main_run(self, group: str) -> Run | None:
        """Return the run that stands for a group: the summary of its seeds, or else the first."""
        own = (run for name, run in self._runs.items() if name.group == group)
        return self._runs.get(RunName(group, SUMMARY_NAME)) or next(own, None)


class SeriesNames(dict[tuple[str, str], str]):
    """Maps a kind of value and a key to a series name, since a tracker has one namespace for all kinds.

    A key keeps its spelling, unless another series has it or the tracker has `reserved` it.
    """

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {"", *reserved}

    def __missing__(self, series: tuple[str, str]) -> str:
        kind, name = map(encodable, series)
        while name in self._taken:
            name += f"_{kind}"
        self._taken.add(name)
        return self.setdefault(series, name)


def digest(text: str) -> str:
    """Return eight safe characters that stand for any text."""
    return hashlib.sha256(encodable(text).encode()).hexdigest()[:8]


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 9]}~{digest(text)}"


def alarm_texts(record: Record) -> dict[str, str]:
    """Return the record's alarms as text under `alarms/<name>`, since a series holds one value a step."""
    names = dict.fromkeys(alarm.name for alarm in record.alarms)
    return {
        f"alarms/{name}": "\n".join(alarm.message for alarm in record.alarms if alarm.name == name)
        for name in names
    }
