"""Stored runs as a pandas frame."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from rollscope.core.errors import require, warn_user
from rollscope.core.wording import encodable
from rollscope.runs.groups import groups_of, varying_settings
from rollscope.runs.tables import read_tables

if TYPE_CHECKING:
    import pandas as pd

_OWN_COLUMNS = ("run", "group", "seed", "step")


def load_runs(*paths: str | os.PathLike[str], keys: str | Iterable[str] | None = None) -> "pd.DataFrame":
    """A row for each run and step, and a column for each key and each setting that varies.

    The first columns are `run`, `group`, `seed` and `step`. A setting with one of those names becomes
    `setting/<name>`, and a key whose name is taken, as by a swept `learning_rate`, becomes `logged/<key>`.

    Args:
        *paths: Run folders, `metrics.jsonl` files, or folders with runs at any depth.
        keys: Load only these, which is faster. They may be glob patterns.
    """
    pandas = require("pandas", extra="plot")
    tables = read_tables(paths, [keys] if isinstance(keys, str) else None if keys is None else list(keys))
    groups, notes = groups_of(tables)
    for note in notes:
        warn_user(note)
    by_run = {
        "run": [encodable(table.name) for table in tables],
        "group": list(map(encodable, groups)),
        "seed": pandas.array([table.seed for table in tables], "Int64"),
    }
    for name in varying_settings(tables):
        column = _free(encodable(name), "setting/", [*_OWN_COLUMNS, *by_run])
        by_run[column] = [_cell(table.settings.get(name)) for table in tables]
    owners = np.repeat(np.arange(len(tables)), [len(table.steps) for table in tables])
    labels = pandas.DataFrame(by_run).take(owners).reset_index(drop=True)
    labels.insert(3, "step", np.concatenate([table.steps for table in tables]))

    parts = [
        pandas.DataFrame(table.values, columns=[*map(encodable, table.keys)], copy=False) for table in tables
    ]
    numbers = pandas.concat(parts, ignore_index=True)
    taken = [*labels, *numbers]
    numbers.columns = [_free(key, "logged/", taken) if key in labels else key for key in numbers]
    return pandas.concat([labels, numbers], axis=1)


def _free(name: str, prefix: str, taken: list[str]) -> str:
    return _free(prefix + name, prefix, taken) if name in taken else name


def _cell(value: object) -> object:
    """Hashable, so that `groupby` takes a setting such as the layers' sizes."""
    if isinstance(value, list):
        return tuple(map(_cell, value))
    return encodable(str(value)) if isinstance(value, dict | str) else value
