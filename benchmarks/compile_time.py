"""The time from nothing to the first report, which is tracing and compiling."""

import sys
from functools import partial

import jax

from benchmarks.measuring import interleaved, ratios, row, seconds, spread
from benchmarks.training import program_for
from benchmarks.workloads import SMALL, everything
from rollscope import ALL, NONE, MetricsCallback, Monitor

DEEP = SMALL.changed("200 parameter arrays", hidden_sizes=(16,) * 49)


def timed(workload, metrics):
    def compile_all():
        program = program_for(workload, Monitor([metrics()]))
        state, metrics_state = program.init()
        program.update.lower(state, metrics_state).compile()
        program.drain.lower(metrics_state).compile()

    jax.clear_caches()
    return seconds(compile_all)


if __name__ == "__main__":
    levels = {
        "NONE": partial(MetricsCallback, NONE),
        "ALL": partial(MetricsCallback, ALL),
        "Everything": everything,
    }
    timed(SMALL, levels["NONE"])  # what only the first compilation of a process pays
    for workload, names, rounds in ((SMALL, ["ALL", "Everything"], 3), (DEEP, ["ALL"], 1)):
        if workload.name in (sys.argv[1:] or [workload.name]):
            times = interleaved(
                {name: partial(timed, workload, levels[name]) for name in ["NONE", *names]}, rounds
            )
            row(f"Seconds to compile NONE, {workload.name}", spread(times["NONE"], 1))
            for name in names:
                row(
                    f"Compile time, {name} ÷ NONE, {workload.name}",
                    spread(ratios(times[name], times["NONE"])),
                )
