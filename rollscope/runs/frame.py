"""Stored runs as a pandas frame."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from rollscope.core.errors import require, warn_user
from rollscope.core.wording import encodable
from rollscope.runs.groups import Seed, grouped, varying
from rollscope.runs.loading import check_keys, load

if TYPE_CHECKING:
    import pandas as pd

_OWN_COLUMNS = ("run", "group", "seed", "step")


def load_runs(
    *paths: str | os.PathLike[str], keys: str | Iterable[str] | None = None, wall_time: bool = False
) -> "pd.DataFrame":
    """Return a row for each run and step, and a column for each key and each setting that varies.

    The first columns are `run`, `group`, `seed` and `step`. A setting with one of those names becomes
    `setting/<name>`, and a key whose name is taken, as by a swept `learning_rate`, becomes `logged/<key>`.

    Args:
        *paths: Run folders, `metrics.jsonl` files, event files, or folders with runs at any depth.
        keys: Load only these, which is faster. They may be glob patterns.
        wall_time: Add the column `seconds`, which counts from each run's first report.
    """
    pandas = require("pandas", extra="plot")
    wanted = [keys] if isinstance(keys, str) else None if keys is None else list(keys)
    runs, notes = load(paths, wanted, needs_times=wall_time)
    check_keys(runs, wanted or (), paths)
    grouping = grouped(runs)
    for note in [*notes, *grouping.ambiguities]:
        warn_user(note)
    seeds, numbers = grouping.seeds, list(map(_number_of, grouping.seeds))
    by_run = {
        "run": [encodable(run.name) for run in runs],
        "group": [encodable(seed.group) for seed in seeds],
        "seed": pandas.array(numbers, "Int64" if all(abs(each or 0) < 2**63 for each in numbers) else object),
    }
    for seed in seeds:
        if seed.env:
            seed.settings["env"] = seed.env
    for name in varying(seeds):
        column = _free(encodable(name), "setting/", [*_OWN_COLUMNS, *["seconds"] * wall_time, *by_run])
        by_run[column] = [_cell(seed.settings.get(name)) for seed in seeds]
    sizes = [len(run.clock.steps) for run in runs]
    labels = pandas.DataFrame(by_run).take(np.repeat(np.arange(len(runs)), sizes)).reset_index(drop=True)
    labels.insert(3, "step", np.concatenate([run.clock.steps for run in runs]))
    if wall_time:
        labels.insert(4, "seconds", np.concatenate([run.clock.values for run in runs]))

    columns = {
        key: np.full(len(labels), np.nan) for key in dict.fromkeys(key for run in runs for key in run.curves)
    }
    for run, first, size in zip(runs, np.cumsum([0, *sizes]), sizes, strict=False):
        for key, (steps, values) in run.curves.items():
            rows = slice(None) if len(steps) == size else np.searchsorted(run.clock.steps, steps)
            columns[key][first : first + size][rows] = values
    taken = [*labels, *columns]
    named = {
        _free(key, "logged/", taken) if key in labels else encodable(key): columns[key] for key in columns
    }
    return pandas.concat([labels, pandas.DataFrame(named, labels.index, copy=False)], axis=1)


def _number_of(seed: Seed) -> int | None:
    return seed.run.member if seed.run.member is not None else seed.seed if type(seed.seed) is int else None


def _free(name: str, prefix: str, taken: list[str]) -> str:
    return _free(prefix + name, prefix, taken) if name in taken else name


def _cell(value: object) -> object:
    """Make a setting hashable, so that `groupby` takes one such as the layers' sizes."""
    if isinstance(value, list):
        return tuple(map(_cell, value))
    return encodable(str(value)) if isinstance(value, dict | str) else value
