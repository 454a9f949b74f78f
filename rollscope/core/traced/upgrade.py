"""Reads the carry of format 1. Both layouts are spelt out, so that neither follows later changes."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

Path = tuple[str, ...]
Arrays = dict[Path, np.ndarray]

_SLOTS = 64
_CHECKS = (
    "NonFinite",
    "FirstRatioError",
    "KlSpike",
    "EntropyCollapse",
    "CriticExplainsNothing",
    "ExplodingGradients",
    "VanishingGradients",
    "DormantUnits",
)


def carry_from_format_1(arrays: Mapping[Path, np.ndarray]) -> Arrays:
    """The same carry in format 2, by path. One of format 2 comes back as it is. Seeds lead each array."""
    upgraded = dict(arrays)
    by_callback: dict[str, Arrays] = defaultdict(dict)
    for path, array in arrays.items():
        if path[0] == "callbacks" and len(path) > 2:
            by_callback[path[1]][path[2:]] = array

    def take(name: str, *path: str) -> np.ndarray:
        return upgraded.pop(("callbacks", name, *path))

    for name, own in by_callback.items():
        kind, mark, number = name.partition("#")
        if kind == "Episodes" and ("open", "totals") in own:
            totals, counts, length = (take(name, "open", field) for field in ("totals", "counts", "length"))
            sums = np.stack(
                [np.concatenate([length[..., None, :], x], axis=-2) for x in (totals, counts)], -3
            )
            upgraded["callbacks", name, "open", "sums"] = sums
            upgraded["callbacks", name, "open", "errors"] = np.zeros_like(sums)
        elif kind == "Tasks" and ("totals",) in own:  # a second copy of what `Episodes` holds
            for path in own:
                take(name, *path)
        elif kind in _CHECKS and own.keys() & {("began",), ("reported",)}:
            health = ("callbacks", f"Health{mark}{number}")
            seeds = next(iter(own.values())).shape
            latch = upgraded.setdefault((*health, "latch"), np.full((*seeds, 3, _SLOTS), -1, np.int32))
            if kind == "NonFinite":
                fired, last_bad = (np.maximum(take(name, field), -1) for field in ("began", "seen"))
                last_good = last_bad
            else:
                last_good, last_bad = take(name, "last_good"), take(name, "last_bad")
                fired = np.where(take(name, "reported"), last_bad, -1)
            latch[..., _CHECKS.index(kind)] = np.stack([last_good, last_bad, fired], axis=-1)
            if kind == "EntropyCollapse":
                upgraded[*health, "first_entropy"] = take(name, "memory", "first")
                upgraded[*health, "action_dimensions"] = take(name, "memory", "dimensions")
    return upgraded
