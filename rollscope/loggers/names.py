"""What runs and series are called in the trackers."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self, TypeVar

from rollscope.core.records import SUMMARY_RUN, Record, seed_of
from rollscope.core.wording import encodable

Run = TypeVar("Run")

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

SUMMARY_NAME = "summary"
BOUND_NAMES = ("ci_low", "ci_high")
RANKING_NAME = "ranking"
SUMMARY_MEMBERS = (SUMMARY_NAME, *BOUND_NAMES, RANKING_NAME)
"""The folders in TensorBoard that are no seeds."""

OWN_EVENTS = ".rollscope"
"""How the names of our event files end."""

DIAGNOSIS_KEY = "diagnosis"
SCORE_KEY = "final_score"


class RunName(NamedTuple):
    """`member` is `seed_<i>` or `summary` among several seeds. Both parts are empty for a lone run."""

    group: str
    member: str

    @classmethod
    def of(cls, record: Record) -> Self:
        seed = seed_of(record)
        member = SUMMARY_NAME if record.run == SUMMARY_RUN else "" if seed is None else f"seed_{seed}"
        return cls(record.group, member)

    def joined(self, separator: str) -> str:
        return encodable(separator.join(filter(None, self)))


def main_run(runs: Mapping[RunName, Run], group: str) -> Run | None:
    """Return the run that stands for a group: the summary of its seeds, or else the first."""
    own = (run for name, run in runs.items() if name.group == group)
    return runs.get(RunName(group, SUMMARY_NAME)) or next(own, None)


def digest(text: str) -> str:
    """Return eight safe characters that stand for any text."""
    return hashlib.sha256(encodable(text).encode()).hexdigest()[:8]


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 9]}~{digest(text)}"


def alarm_texts(record: Record) -> dict[str, str]:
    """Return the record's alarms as text under `alarms/<name>`, since a series holds one value a step."""
    texts: dict[str, str] = {}
    for alarm in record.alarms:
        key = f"alarms/{alarm.name}"
        texts[key] = f"{texts[key]}\n{alarm.message}" if key in texts else alarm.message
    return texts


class SeriesNames(dict[str, str]):
    """Maps the keys of one kind of value to series names. A key keeps its spelling unless that is taken.

    A tracker has one namespace for all kinds, so the mappings of one run share the set `taken`.
    """

    def __init__(self, kind: str, taken: set[str]) -> None:
        super().__init__()
        self._kind = kind
        self._taken = taken

    def __missing__(self, key: str) -> str:
        name = encodable(key)
        while not name or name in self._taken:
            name += f"_{self._kind}"
        self._taken.add(name)
        self[key] = name
        return name


class RunNames:
    """The series names of one run, none of which is among the tracker's `reserved` ones."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.taken = set(reserved)
        self.scalars = SeriesNames("scalar", self.taken)
        self.histograms = SeriesNames("histogram", self.taken)
        self.tables = SeriesNames("table", self.taken)
        self.texts = SeriesNames("text", self.taken)
        self.videos = SeriesNames("video", self.taken)
        self.alarms = SeriesNames("alarm", self.taken)
        self.summaries = SeriesNames("summary", self.taken)
