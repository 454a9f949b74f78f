"""Interleaved timing, and how its results are printed."""

import random
import statistics
import time


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(measurements, rounds):
    """Each measurement once a round, in a new order each time, so that the machine's drift hits all alike."""
    rng, found = random.Random(0), {name: [] for name in measurements}
    for _ in range(rounds):
        for name in rng.sample(list(measurements), len(measurements)):
            found[name].append(measurements[name]())
    return found


def ratios(tops, bottoms):
    return [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]


def spread(values, digits=2):
    """The median, and a 90% bootstrap interval for it."""
    rng = random.Random(0)
    medians = sorted(statistics.median(rng.choices(values, k=len(values))) for _ in range(1000))
    return f"{statistics.median(values):,.{digits}f} ({medians[50]:,.{digits}f}–{medians[949]:,.{digits}f})"


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)
