"""What loggers receive: plain Python values, with no trace of JAX."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from rollscope.reducers.histograms import BINS as HISTOGRAM_BINS
from rollscope.reducers.histograms import bin_counts

SUMMARY_RUN = -1
"""The `run` of a record that summarises a group's seeds."""


@dataclass(frozen=True)
class Histogram:
    """`counts[i]` values lie between `edges[i]` and `edges[i + 1]`. Edges are finite and rise strictly."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]

    @classmethod
    def between(cls, low: float, high: float, counts: Iterable[int]) -> Self:
        """Make equal bins from `low` to `high`, or a single bin where the range is too narrow to divide."""
        counts = tuple(counts)
        shares = (index / len(counts) for index in range(len(counts) + 1))
        edges = tuple(low * (1 - share) + high * share for share in shares)
        if low < high and all(left < right for left, right in pairwise(edges)):
            return cls(edges, counts)
        margin = max(0.5, abs(low) * 1e-6)
        return cls((low - margin, high + margin), (sum(counts),))

    @classmethod
    def of(cls, values: Iterable[float], bins: int = HISTOGRAM_BINS) -> Self | None:
        """Bin the finite values, or give None when there are none."""
        given = np.fromiter(values, np.float64)
        finite = given[np.isfinite(given)]
        if not finite.size:
            return None
        low, high = finite.min().item(), finite.max().item()
        return cls.between(low, high, bin_counts(finite, low, high, bins))


Cell = str | float | int | bool | None


@dataclass(frozen=True)
class Table:
    """Rows of plain cells. `note` is shown with the table, such as how many rows were left out."""

    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]
    note: str = ""


@dataclass(frozen=True)
class Video:
    """An animated GIF. One frame makes a still picture."""

    gif: bytes = field(repr=False)
    width: int
    height: int

    @classmethod
    def of(cls, frames: Iterable[ArrayLike], fps: float = 25) -> Self:
        """Encode uint8 frames shaped `[height, width, 3]`, or grey ones. Above 50 fps, some are left out."""
        import io

        from PIL import Image

        arrays = [np.asarray(frame) for frame in frames]
        if not arrays:
            raise ValueError("A video needs at least one frame.")
        if not 0 < fps < np.inf:
            raise ValueError(f"`fps` must be a positive number, not {fps!r}.")
        # A GIF counts in hundredths of a second, and browsers slow down a frame that lasts under two.
        hundredths = max(round(100 * len(arrays) / fps), 2)
        count = min(len(arrays), hundredths // 2)
        shown = (arrays[index] for index in np.linspace(0, len(arrays) - 1, count).round().astype(int))
        images = [Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame) for frame in shown]
        milliseconds = (10 * np.diff(np.arange(count + 1) * hundredths // count)).tolist()
        gif = io.BytesIO()
        images[0].save(gif, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0)
        return cls(gif.getvalue(), *images[0].size)


Media = Video | str
"""A string is plain text, never markup."""


@dataclass(frozen=True)
class Alarm:
    """Something broke. `message` says what it means and what to try."""

    name: str
    message: str


@dataclass(frozen=True)
class CheckState:
    """How the check behind an alarm stands.

    Attributes:
        detail: What it inferred if it passed, why it is undecided, or the signals for want of which it is
            not run.
    """

    alarm: str
    status: Literal["passed", "failed", "undecided", "not run"]
    detail: str = ""


Status = Literal["matches", "departs", "not judged"]


@dataclass(frozen=True)
class StageState:
    """How one stage of the update compares with the right formulas for it.

    Attributes:
        detail: The formula that matches, a worked example of the departure, or what a verdict would need.
    """

    stage: str
    status: Status
    detail: str = ""


@dataclass
class Record:
    """One report of one run.

    Attributes:
        step: Env steps so far.
        run: The run's index, or `SUMMARY_RUN`.
        num_runs: How many runs train side by side. In a summary, how many seeds it covers.
        checks: In a few of a run's records, the state of each check. The latest of each stands.
        group: In a sweep, the settings that vary, such as `lr=0.001`. A group's runs differ only in the seed.
        seed: In a group of several runs that `Reporter(runs=...)` describes, this one's seed.
        settings: The run's own hyperparameters, which override the shared ones.
        stages: In a few of a run's records, the state of each stage of the update. The latest of each stands.
    """

    step: int
    scalars: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    media: dict[str, Media] = field(default_factory=dict)
    alarms: list[Alarm] = field(default_factory=list)
    run: int = 0
    num_runs: int = 1
    checks: list[CheckState] = field(default_factory=list)
    group: str = ""
    seed: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    stages: list[StageState] = field(default_factory=list)

    def add(self, values: Mapping[str, object]) -> Self:
        """File each value by its type. Nested mappings become `name/child`, and None is left out."""
        for key, value in values.items():
            if not isinstance(key, str) or not key:
                raise TypeError(f"A key must be a non-empty string, not {key!r}.")
            match value:
                case None:
                    pass
                case Mapping():
                    self.add({f"{key}/{name}": child for name, child in value.items()})
                case Histogram():
                    self.histograms[key] = value
                case Alarm():
                    self.alarms.append(value)
                case CheckState():
                    self.checks.append(value)
                case StageState():
                    self.stages.append(value)
                case Table():
                    self.tables[key] = value
                case Video() | str():
                    self.media[key] = value
                case _:
                    self.scalars[key] = _as_float(key, value)
        return self

    def entries(self) -> tuple[dict[str, Any], ...]:
        """Give the dictionaries of every type of keyed value."""
        return self.scalars, self.histograms, self.tables, self.media


def seed_of(record: Record) -> int | None:
    """Give the seed that tells a run from the others of its group, or None for a summary or a lone run."""
    if record.run == SUMMARY_RUN or record.num_runs == 1:
        return None
    return record.seed if record.group or record.seed is not None else record.run


def _as_float(key: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(
            f"{key!r} must be a number, text, Histogram, Table or Video, not {type(value).__name__}."
        ) from None
