"""Which stored runs are seeds of one setting."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from rollscope.core.errors import InputError
from rollscope.core.host.runs import group_names
from rollscope.runs.tables import RunTable, nearest

_FOLDER = "folder"


def varying_settings(tables: Sequence[RunTable]) -> list[str]:
    names = dict.fromkeys(name for table in tables for name in table.settings)
    return [name for name in names if len({repr(_setting(table, name)) for table in tables}) > 1]


def groups_of(tables: Sequence[RunTable], by: Sequence[str] | None = None) -> tuple[list[str], list[str]]:
    """The name of each run's group, and notes on what was unclear.

    Args:
        by: The settings that make a group, or `folder` for the one around a run's own. By default, all of
            them but the seed.
    """
    known = {_FOLDER, *(name for table in tables for name in table.settings)}
    for name in by or ():
        if name not in known:
            raise InputError(f"No run has the setting {name!r}. {nearest(name, known)}")
    chosen = by or varying_settings(tables)
    names = group_names([{name: _setting(table, name) for name in chosen} for table in tables])
    notes = []
    if by:
        if pooled := [name for name in varying_settings(tables) if _varies_in_a_group(name, tables, names)]:
            notes.append(f"A group's runs differ in {', '.join(pooled)}, and are taken as its seeds.")
    elif twins := _groups_with_twins(tables, names):
        notes.append(
            "Some runs have the same settings and no different seed, so each folder is a group of its own. "
            "To take them as seeds, group by a setting or by `folder`."
        )
        names = [
            " ".join(filter(None, (table.source, name))) if name in twins else name
            for table, name in zip(tables, names, strict=True)
        ]
    lone_name = tables[0].source if len({table.source for table in tables}) == 1 else "all runs"
    return [name or lone_name for name in names], notes


def _setting(table: RunTable, name: str) -> object:
    if name == _FOLDER and name not in table.settings:
        return str(PurePosixPath(table.source).parent)
    value = table.settings.get(name)
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole and value is not None else value  # 1e6 and 1000000 are one setting


def _varies_in_a_group(setting: str, tables: Sequence[RunTable], groups: Sequence[str]) -> bool:
    pairs = {(group, repr(_setting(table, setting))) for table, group in zip(tables, groups, strict=True)}
    return len(pairs) > len(set(groups))


def _groups_with_twins(tables: Sequence[RunTable], groups: Sequence[str]) -> set[str]:
    """Twins may be two versions of the code, as easily as two seeds that nobody recorded."""
    places = {(group, table.seed, table.source) for table, group in zip(tables, groups, strict=True)}
    counts = Counter((group, seed) for group, seed, _ in places)
    return {group for (group, _), count in counts.items() if count > 1}
