"""Label the runs that train side by side with their settings, and with the groups of seeds that they form."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rollscope.core.errors import InputError, warn_user
from rollscope.core.masking import masked
from rollscope.core.records import Record
from rollscope.core.settings import flattened, unpacked

Settings = Mapping[str, object]

log = logging.getLogger("rollscope")


class _Label(NamedTuple):
    group: str
    seed: int | None
    settings: dict[str, object]


class Runs:
    """Matches what `Reporter(runs=...)` says with what arrives, and warns where that is unclear."""

    def __init__(self, described: Iterable[Settings] | None) -> None:
        self._described = [] if described is None else _labels(described)
        self._by_count = {len(self._described): self._described}
        self._unowned: object = None
        self._has_repeats = self._has_warned = False

    def settings_of(self, run: int) -> dict[str, object]:
        """Return a run's own settings, by dotted path."""
        return dict(flattened(self._described[run].settings, ".")) if run < len(self._described) else {}

    def label(
        self, records: Sequence[Record], shape: tuple[int, ...] | None, errors: list[BaseException]
    ) -> None:
        """Give each record its group, seed and settings. `shape` is None for a record that names no run."""
        if shape is None:
            unowned = records[0].step, records[0].scalars.keys()
            self._has_repeats |= bool(records[0].scalars) and unowned == self._unowned
            self._unowned = unowned
            labels = self._described if len(self._described) == 1 else [_Label("", None, {})]
        elif not (labels := self._by_count.get(math.prod(shape), [])):
            labels = self._by_count[math.prod(shape)] = self._undescribed(shape, errors)
        for record in records:
            record.group, record.seed, record.settings = labels[record.run]
        if self._has_repeats and not self._has_warned and max(self._by_count) > 1:
            self._has_warned = True
            log.warning(
                "reporter.log got the same keys several times at one step, and cannot tell whose they are. "
                "Inside vmap, call reporter.stream(values, step). On the host, pass a dict for each run."
            )

    def _undescribed(self, shape: tuple[int, ...], errors: list[BaseException]) -> list[_Label]:
        count, sizes = math.prod(shape), " × ".join(map(str, shape))
        if self._described:
            error = InputError(
                f"`runs` lists {len(self._described)} runs, but the loop has {count}"
                f"{f' ({sizes})' * (len(shape) > 1)}. They are logged by number, with no summary."
            )
            log.error("%s", error)  # a compiled loop raises only when it has ended
            errors.append(error)
            return _labels({"run": index} for index in range(count))
        if len(shape) < 2:
            return [_Label("", None, {})] * count
        warn_user(
            f"The loop has {sizes} runs in nested maps. The innermost {shape[-1]} are taken for seeds, and "
            "nothing is pooled across the others. Say what each run is with Reporter(runs=[{...}, ...])."
        )
        return _labels({"group": index // shape[-1]} for index in range(count))


def _labels(runs: Iterable[Settings]) -> list[_Label]:
    """Group the runs that differ only in `seed`, or not at all."""
    listed = [*map(_as_written, runs)] if isinstance(runs, Iterable) else []
    if not listed or not all(isinstance(run, Mapping) for run in listed):
        raise InputError(
            "`runs` must be a list with a dict of settings for each run, such as "
            f"[{{'lr': 0.001, 'seed': 0}}, {{'lr': 0.001, 'seed': 1}}], not {runs!r}."
        )
    settings = [masked(run) for run in listed]
    named, groups = list(zip(_group_names(settings), settings, strict=True)), defaultdict(list)
    for name, run in named:
        groups[name].append(run)
    seeds = {name: iter(_seeds(group)) for name, group in groups.items()}
    return [_Label(name, next(seeds[name]), run) for name, run in named]


def _group_names(runs: Sequence[Settings]) -> list[str]:
    """Name each run by the settings that vary other than `seed`, such as `lr=0.001,gamma=0.9`."""
    flat = [dict(flattened(run, ".")) for run in runs]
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
    """Return each run's `seed`, or its place in the group where that is no whole number."""
    seeds = [seed for run in group if isinstance(seed := run.get("seed"), int)]
    if len(group) == 1:
        return [None]
    if len(seeds) < len(group):
        return range(len(group))
    if twice := [run for run, seed in zip(group, seeds, strict=True) if seeds.count(seed) > 1]:
        raise InputError(f"`runs` lists {twice[0]} twice. Give each of a group's runs a seed of its own.")
    return seeds


def _as_written(value: object) -> object:
    """Return an array's numbers as they were written. 0.001 in float32 would read 0.0010000000474974513."""
    if isinstance(value := unpacked(value), Mapping):
        return {key: _as_written(child) for key, child in value.items()}
    if not isinstance(dtype := getattr(value, "dtype", None), np.dtype):
        return value
    array = np.asarray(value)
    return (array.astype(str).astype(float) if dtype.kind == "f" else array).tolist()
