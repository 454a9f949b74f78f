"""Interleaved timing, and how its results are printed."""

import statistics
import time


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(measurements, rounds):
    """Each measurement once a round, in turning order, so that drift in the machine hits all alike."""
    names, found = list(measurements), {name: [] for name in measurements}
    for index in range(rounds):
        shift = index % len(names)
        for name in names[shift:] + names[:shift]:
            found[name].append(measurements[name]())
    return found


def ratios(tops, bottoms):
    return [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]


def spread(values, digits=2):
    """The median, and the range of the middle half."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:,.{digits}f} ({low:,.{digits}f}–{high:,.{digits}f})"


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)
