"""How an array is asked to be summarised, and the summary that comes back."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from rollscope.reducers.histograms import bin_counts
from rollscope.reducers.percentiles import percentile_name
from rollscope.reducers.tree import Mask, Tree, join

Field = Literal["mean", "std", "min", "max", "sum", "count"]


@dataclass(frozen=True, eq=False)
class Stats:
    """Says how to log a tree of arrays, where the default (`mean`, `std`, percentiles) is not wanted.

    Attributes:
        mask: True where a value counts. It lines up with the values' leading axes.
        fields: Each gives a key `name/<field>`.
        only: Log this one field as `name`, with no percentiles or histogram.
    """

    values: Tree
    _: KW_ONLY
    mask: Mask = None
    fields: tuple[Field, ...] = ("mean", "std")
    only: Field | None = None

    def __post_init__(self) -> None:
        for name in (*self.fields, self.only or "mean"):
            if name not in get_args(Field):
                raise ValueError(f"Unknown field {name!r}. Choose from: {', '.join(get_args(Field))}.")


@dataclass(frozen=True, eq=False)
class Rows(Stats):
    """Many named series that already lie in one `[name, n]` array, which is then never taken apart."""

    names: Sequence[str] = field(kw_only=True)


class Pooled(Stats):
    """All leaves of the tree as one series, with no copy of the large ones."""


@dataclass(frozen=True)
class Series:
    """One array's static description: which keys it gives, whose it is, and where it is measured.

    Attributes:
        latest: A report shows its latest observation, and not all of them.
    """

    name: str
    fields: tuple[Field, ...] = ("mean", "std")
    only: Field | None = None
    percentiles: tuple[float, ...] = ()
    histogram: bool = False
    owner: str = ""
    place: str = ""
    latest: bool = False

    @cached_property
    def inner_percentiles(self) -> tuple[float, ...]:
        """The percentiles that need a selection. The others are the extremes."""
        return tuple(percentile for percentile in self.percentiles if 0 < percentile < 100)

    @property
    def sampled(self) -> bool:
        return self.histogram or bool(self.inner_percentiles)

    def logged_keys(self) -> list[str]:
        """List every key that the series can give."""
        if self.only:
            return [self.name, join(self.name, "nonfinite")]
        suffixes = [*self.fields, *map(percentile_name, self.percentiles), "nonfinite"]
        return [join(self.name, suffix) for suffix in suffixes] + [self.name] * self.histogram

    def filtered(self, keeps: Callable[[str], bool]) -> Self | None:
        """Drop the percentiles and the histogram that are not logged, or give None if no key is left."""
        if not any(map(keeps, self.logged_keys())):
            return None
        kept = tuple(level for level in self.percentiles if keeps(join(self.name, percentile_name(level))))
        return replace(self, percentiles=kept, histogram=self.histogram and keeps(self.name))


@dataclass(slots=True)
class Summary:
    """One array over one report, on the host. With `count` zero, the statistics mean nothing."""

    series: Series
    count: int
    nonfinite: int
    mean: float
    std: float
    min: float
    max: float
    percentiles: dict[float, float] = field(default_factory=dict)
    bin_counts: list[int] | None = None

    @classmethod
    def of(cls, series: Series, values: ArrayLike) -> Self:
        """Summarise values that are on the host already."""
        values = np.asarray(values, np.float64).ravel()
        finite = values[np.isfinite(values)]
        if not finite.size:
            return cls(series, 0, values.size, 0, 0, 0, 0)
        low, high = finite.min().item(), finite.max().item()
        summary = cls(series, finite.size, values.size - finite.size, finite.mean(), finite.std(), low, high)
        found = np.percentile(finite, series.percentiles).tolist()
        summary.percentiles = dict(zip(series.percentiles, found, strict=True))
        if series.histogram:
            summary.bin_counts = bin_counts(finite, low, high)
        return summary

    @property
    def sum(self) -> float:
        return self.mean * self.count

    def scalars(self, name: str) -> dict[str, float]:
        """Give the keys to log. With no values there are no statistics, rather than a placeholder."""
        series, prefix = self.series, name and f"{name}/"
        scalars = {f"{prefix}nonfinite": float(self.nonfinite)} if self.nonfinite else {}
        if series.only:
            if self.count or series.only == "count":
                scalars[name] = float(getattr(self, series.only))
        elif self.count:
            for statistic in series.fields:
                scalars[prefix + statistic] = float(getattr(self, statistic))
            for percentile, value in self.percentiles.items():
                scalars[prefix + percentile_name(percentile)] = value
        return scalars
