"""Reads the carry of format 1. Both layouts are spelt out, so that neither follows later changes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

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
            for path, array in _blank_health(next(iter(own.values())).shape):
                upgraded.setdefault((*health, *path), array)
            if kind == "NonFinite":
                fired, last_bad = (np.maximum(take(name, field), -1) for field in ("began", "seen"))
                last_good = last_bad
            else:
                last_good, last_bad = take(name, "last_good"), take(name, "last_bad")
                fired = np.where(take(name, "reported"), last_bad, -1)
            latch = upgraded[*health, "latch", "updates"]
            latch[..., _CHECKS.index(kind)] = np.stack([last_good, last_bad, fired], axis=-1)
            if kind == "EntropyCollapse":
                for field in ("first", "dimensions"):
                    upgraded[*health, "memory", "entropy_collapse", field] = take(name, "memory", field)
    return upgraded


def _blank_health(seeds: tuple[int, ...]) -> Iterator[tuple[Path, np.ndarray]]:
    yield ("latch", "updates"), np.full((*seeds, 3, _SLOTS), -1, np.int32)
    yield ("memory", "entropy_collapse", "first"), np.full(seeds, np.nan, np.float32)
    yield ("memory", "entropy_collapse", "dimensions"), np.full(seeds, -1, np.int32)
