"""The notice at a run's start of what its loop cannot give."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rollscope.core.levels import Level

_GRADIENTS = "Minibatch.grads (or optimizer=)"


def how_to_give(path: str) -> str:
    """Spell a signal's path as a loop would write it."""
    place, _, field = path.partition(".")
    if place == "gradients":
        return _GRADIENTS
    return f"{place.capitalize()}.{field}" if field else f"{place}="


def notice_of(missing: Mapping[Level, Sequence[str]]) -> str:
    """Write a line for each signal, with the fields that it lacks and the flags that want them."""
    paths, flags = defaultdict(list), defaultdict(list)
    for flag, wanted in missing.items():
        for path in wanted:
            paths[path.split(".")[0]].append(path)
            flags[path.split(".")[0]].append(str(flag.name))
    lines = ["Not logged, for want of signals:"]
    for place, wanted in paths.items():
        fields = list(dict.fromkeys(path.partition(".")[2] for path in wanted if "." in path))
        signal = f"{place.capitalize()}({', '.join(fields)})" if fields else how_to_give(place)
        lines.append(f"  - {signal} would add to {', '.join(dict.fromkeys(flags[place]))}")
    return "\n".join(lines)
