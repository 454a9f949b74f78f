"""What each part of logging adds to an update, with no tracker.

Single updates take turns, which cancels more of a shared machine's drift than blocks of them do.
"""

import statistics
from functools import partial

from benchmarks.measuring import interleaved, ratios, row, spread
from benchmarks.training import Training
from benchmarks.workloads import MEDIUM, SMALL, everything
from rollscope import MetricsCallback

if __name__ == "__main__":
    for workload, rounds in ((SMALL, 400), (MEDIUM, 120)):
        steps = {level: MetricsCallback(level) for level in ("none", "basic", "all,~layers", "all")}
        steps["all, five percentiles"] = everything()
        runs = {name: Training(workload, metrics, trackers=()) for name, metrics in steps.items()}
        times = interleaved({name: partial(run.timed, 1) for name, run in runs.items()}, rounds)
        for name, run in runs.items():
            run.close()
            if name != "none":
                row(f"{name} ÷ none, {workload.name}", spread(ratios(times[name], times["none"])))
        row(f"Milliseconds an update, none, {workload.name}", f"{1e3 * statistics.median(times['none']):.0f}")
