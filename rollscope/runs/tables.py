"""The numbers of stored runs, as a table of steps × keys for each run."""

import difflib
import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.records import SUMMARY_RUN
from rollscope.core.settings import flattened
from rollscope.loggers.jsonl_reader import read_with_config
from rollscope.loggers.names import RunName
from rollscope.runs.stored import files_under, names_of

_SEED_SETTINGS = ("seed", "SEED")


@dataclass(frozen=True)
class RunTable:
    """One seed's numbers.

    Attributes:
        source: The name of the run's folder or file, which its name begins with.
        settings: Flat, and without the seed.
        values: `[step, key]`, with NaN where a key was not logged.
    """

    name: str
    source: str
    seed: int | None
    settings: dict[str, Any]
    steps: np.ndarray
    keys: tuple[str, ...]
    values: np.ndarray


def read_tables(paths: Iterable[str | os.PathLike[str]], keys: Sequence[str] | None = None) -> list[RunTable]:
    """The runs in or under the paths. `keys` may hold glob patterns, and each must match in some run."""
    files = files_under(paths)
    named = list(zip(files, names_of(files), strict=True))
    tables = [table for file, name in named for table in _tables_in(file, name, keys)]
    if not tables:
        raise InputError(f"{files[0]} holds no whole record: the run ended before its first report.")
    found = {key for table in tables for key in table.keys}
    for wanted in keys or ():
        if not any(_matches(key, [wanted]) for key in found):
            known = {
                key for file, name in named for table in _tables_in(file, name, None) for key in table.keys
            }
            raise InputError(f"No run has the key {wanted!r}. {nearest(wanted, known)}")
    return tables


def nearest(wanted: str, known: Iterable[str]) -> str:
    """A sentence with the names that may have been meant."""
    names = sorted(known, key=lambda name: (not name.endswith("/mean"), len(name), name))
    holding = [name for name in names if wanted.lower() in name.lower()]
    near = dict.fromkeys([*holding[:5], *difflib.get_close_matches(wanted, names, 5, 0.5)]) or names[:8]
    return f"The nearest are: {', '.join(near)}." if near else "There is none."


class _Owner(msgspec.Struct):
    step: int
    run: int
    num_runs: int
    group: str = ""
    seed: int | None = None
    settings: dict[str, Any] = {}


class _Row(NamedTuple):
    """Packed, since a Python float takes four times the memory."""

    step: int
    owner: _Owner
    keys: tuple[str, ...]
    packed: bytes


def _tables_in(file: Path, source: str, wanted: Sequence[str] | None) -> Iterator[RunTable]:
    layouts: dict[tuple[str, ...], tuple[str, ...]] = {}

    def row_of(line: dict[str, Any]) -> _Row:
        owner, scalars = msgspec.convert(line, _Owner, strict=False), line["scalars"]
        keys = layouts.setdefault(names := tuple(scalars), names)
        try:
            return _Row(owner.step, owner, keys, struct.pack(f"{len(keys)}d", *scalars.values()))
        except struct.error:  # "NaN" is still text in a line that msgspec could not parse
            return _Row(owner.step, owner, keys, np.array([*map(float, scalars.values())]).tobytes())

    rows, config = read_with_config(file, row_of, _shape_of_a_line(wanted))
    by_run = defaultdict(list)
    for row in rows:
        if row.owner.run != SUMMARY_RUN:
            by_run[row.owner.group, row.owner.run, row.owner.num_runs].append(row)
    for own in by_run.values():
        owner = own[-1].owner
        settings = dict(flattened(config, ".")) | dict(flattened(owner.settings, "."))
        is_ownerless = owner.num_runs == 1 and len(by_run) > 1  # logged for none of the file's seeds
        seed = None if is_ownerless else _seed_of(owner, settings)
        member = "" if owner.num_runs == 1 or seed is None else f"seed_{seed}"
        name = "/".join(filter(None, (source, *RunName(owner.group, member))))
        settings = {key: value for key, value in settings.items() if key not in (*_SEED_SETTINGS, "seeds")}
        yield RunTable(name, source, seed, settings, *_merged(own, wanted))


def _seed_of(owner: _Owner, settings: Mapping[str, Any]) -> int | None:
    stated = next((seed for name in _SEED_SETTINGS if isinstance(seed := settings.get(name), int)), None)
    if owner.seed is not None:
        return owner.seed
    if owner.num_runs == 1 or owner.group:
        return stated
    counts_from_it = settings.get("seeds") == owner.num_runs  # as the trainer's seeds do
    return owner.run + (stated or 0 if counts_from_it else 0)


def _merged(rows: list[_Row], wanted: Sequence[str] | None) -> tuple[np.ndarray, tuple[str, ...], np.ndarray]:
    """Records of one step, such as a report and its evaluation, share a row. The later value stands."""
    steps, places = np.unique([row.step for row in rows], return_inverse=True)
    layouts = {id(row.keys): row.keys for row in rows}  # hashing the keys of every row would be slow
    keys = tuple(dict.fromkeys(key for layout in layouts.values() for key in layout if _matches(key, wanted)))
    columns = {key: index for index, key in enumerate(keys)}
    # Keys that are not wanted go to a spare column.
    targets = {
        each: np.array([columns.get(key, len(keys)) for key in layout], int)
        for each, layout in layouts.items()
    }
    values = np.full((len(steps), len(keys) + 1), np.nan)
    for place, row in zip(places.tolist(), rows, strict=True):
        values[place][targets[id(row.keys)]] = np.frombuffer(row.packed)
    return steps, keys, values[:, :-1]


def _matches(key: str, wanted: Sequence[str] | None) -> bool:
    return wanted is None or any(key == pattern or fnmatchcase(key, pattern) for pattern in wanted)


def _shape_of_a_line(wanted: Sequence[str] | None) -> Any:
    """Given the keys, msgspec passes over the other values without making objects of them."""
    typed_dict: Any = TypedDict
    scalars: Any = dict[str, float]
    if wanted is not None and not any(set(key) & set("*?[") for key in wanted):
        scalars = typed_dict("Scalars", dict.fromkeys(wanted, float), total=False)
    fields = dict.fromkeys(("format", "start", *_Owner.__struct_fields__), Any)
    return typed_dict("Line", {**fields, "scalars": scalars}, total=False)
