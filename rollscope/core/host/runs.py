"""The runs that train side by side: their settings, and the groups of seeds that they form."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from rollscope.core.errors import InputError, warn_user
from rollscope.core.host.seeds import summarize_seeds
from rollscope.core.masking import masked
from rollscope.core.records import Record
from rollscope.core.settings import flattened, unpacked

Settings = Mapping[str, object]

log = logging.getLogger("rollscope")


@dataclass(frozen=True)
class _Label:
    group: str = ""
    seed: int | None = None
    settings: dict[str, object] = field(default_factory=dict)


class Runs:
    """Labels each run's records, and summarises the seeds of each group."""

    def __init__(self, labels: Sequence[_Label]) -> None:
        self._labels = labels

    def __len__(self) -> int:
        return len(self._labels)

    @classmethod
    def of(cls, runs: Iterable[Settings]) -> Self:
        """Group the runs that differ only in `seed`, or not at all."""
        listed = (
            []
            if isinstance(runs, Mapping | str) or not isinstance(runs, Iterable)
            else [*map(unpacked, runs)]
        )
        if not listed or not all(isinstance(run, Mapping) for run in listed):
            raise InputError(
                "`runs` must be a list with a dict of settings for each run, such as "
                f"[{{'lr': 0.001, 'seed': 0}}, {{'lr': 0.001, 'seed': 1}}], not {runs!r}."
            )
        settings = [{str(key): _simplest(value) for key, value in run.items()} for run in listed]
        settings = [masked(run) for run in settings]
        names, members = group_names(settings), defaultdict(list)
        for index, name in enumerate(names):
            members[name].append(index)
        seeds: dict[int, int | None] = {}
        for indices in members.values():
            seeds.update(zip(indices, _seeds([settings[index] for index in indices]), strict=True))
        return cls([_Label(name, seeds[index], settings[index]) for index, name in enumerate(names)])

    def settings_of(self, run: int) -> dict[str, object]:
        return self._labels[run].settings if run < len(self) else {}

    def label(self, record: Record) -> None:
        label = self._labels[record.run]
        record.group, record.seed, record.settings = label.group, label.seed, label.settings

    def summaries(self, records: Sequence[Record]) -> Iterator[Record]:
        """Summarise each group of several seeds, from the labelled records of one report."""
        groups = defaultdict(list)
        for record in records:
            groups[record.group].append(record)
        return (summarize_seeds(seeds) for seeds in groups.values() if len(seeds) > 1)


class RunsOfALoop:
    """Matches what `Reporter(runs=...)` says with what arrives, and speaks up where they leave a doubt."""

    def __init__(self, described: Iterable[Settings] | None) -> None:
        self._described = None if described is None else Runs.of(described)
        self._by_count: dict[int, Runs] = {len(self._described): self._described} if self._described else {}
        self._unowned: object = None
        self._has_repeats = self._has_warned = False

    def of(
        self, records: Sequence[Record], shape: tuple[int, ...] | None, errors: list[BaseException]
    ) -> Runs:
        """Find the runs of these records. `shape` is None for a record that names no run."""
        if shape is None:
            unowned = records[0].step, records[0].scalars.keys()
            self._has_repeats |= bool(records[0].scalars) and unowned == self._unowned
            self._unowned, runs = unowned, Runs([_Label()])
            if self._described and len(self._described) == 1:
                runs = self._described
        elif not (runs := self._by_count.get(count := math.prod(shape), Runs([]))):
            runs = self._by_count[count] = self._undescribed(shape, errors)
        if self._has_repeats and not self._has_warned and max(self._by_count, default=1) > 1:
            self._has_warned = True
            log.warning(
                "reporter.log got the same keys several times at one step, and cannot tell whose they are. "
                "Inside vmap, call reporter.stream(values, step). On the host, pass a dict for each run."
            )
        return runs

    def settings_of(self, run: int) -> dict[str, object]:
        return dict(flattened(self._described.settings_of(run), ".")) if self._described else {}

    def _undescribed(self, shape: tuple[int, ...], errors: list[BaseException]) -> Runs:
        count, sizes = math.prod(shape), " × ".join(map(str, shape))
        if self._described:
            error = InputError(
                f"`runs` lists {len(self._described)} runs, but the loop has {count}"
                f"{f' ({sizes})' * (len(shape) > 1)}. They are logged by number, with no summary."
            )
            log.error("%s", error)  # a compiled loop raises only when it has ended
            errors.append(error)
            return Runs.of({"run": index} for index in range(count))
        if len(shape) < 2:
            return Runs([_Label()] * count)
        warn_user(
            f"The loop has {sizes} runs in nested maps. The innermost {shape[-1]} are taken for seeds, and "
            "nothing is pooled across the others. Say what each run is with Reporter(runs=[{...}, ...])."
        )
        return Runs.of({"group": index // shape[-1]} for index in range(count))


def group_names(runs: Sequence[Settings]) -> list[str]:
    """Name each run by the settings that vary other than `seed`, such as `lr=0.001,gamma=0.9`."""
    flat = [{key: getattr(value, "__name__", value) for key, value in flattened(run, ".")} for run in runs]
    keys = dict.fromkeys(key for run in flat for key in run if key != "seed")
    varying = [key for key in keys if len({repr(run.get(key)) for run in flat}) > 1]
    names = [",".join(f"{key}={run.get(key)}" for key in varying) for run in flat]
    first: dict[str, list[str]] = {}
    for name, run in zip(names, flat, strict=True):
        values = [repr(run.get(key)) for key in varying]
        if first.setdefault(name, values) != values:
            raise InputError(f"Two runs have different settings that both read {name!r}. Change one.")
    return names


def _seeds(group: Sequence[Settings]) -> Sequence[int | None]:
    """Give each run's `seed`, or its place in the group where that is no whole number."""
    seeds = [seed for run in group if isinstance(seed := run.get("seed"), int)]
    if len(group) == 1:
        return [None]
    if len(seeds) < len(group):
        return range(len(group))
    if len(set(seeds)) < len(seeds):
        twice = next(run for run, seed in zip(group, seeds, strict=True) if seeds.count(seed) > 1)
        raise InputError(f"`runs` lists {twice} twice. Give each of a group's runs a seed of its own.")
    return seeds


def _simplest(value: object) -> object:
    """Give an array's number as it was written. 0.001 in float32 would read 0.0010000000474974513."""
    if isinstance(value := unpacked(value), Mapping):
        return {str(key): _simplest(child) for key, child in value.items()}
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return value
    array = np.asarray(value)
    return (array.astype(str).astype(float) if dtype.kind == "f" else array).tolist()
