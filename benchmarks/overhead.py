"""What logging everything costs, end to end; and our speed with it beside nnx-ppo's without."""

import sys
from functools import partial

from benchmarks.measuring import interleaved, ratios, row, spread
from benchmarks.peer import PeerTraining
from benchmarks.training import Training
from benchmarks.workloads import MEDIUM, SMALL, everything
from rollscope import NONE, MetricsCallback


def measure(workload, updates, rounds):
    ours = {
        "NONE": Training(workload, MetricsCallback(NONE), trackers=()),
        "Everything": Training(workload, everything()),
        "Everything, every tenth update, histograms": Training(
            workload, everything(report_every=10, histograms=True)
        ),
        "Everything, no tracker": Training(workload, everything(), trackers=()),
    }
    runs = {**ours, "peer": PeerTraining(workload)}
    times = interleaved({name: partial(run.timed, updates) for name, run in runs.items()}, rounds)
    for name, run in ours.items():
        run.close()
        if name != "NONE":
            row(f"{name} ÷ NONE, {workload.name}", spread(ratios(times[name], times["NONE"]), 3))
    row(
        f"Our speed with everything ÷ nnx-ppo's, {workload.name}",
        spread(ratios(times["peer"], times["Everything"])),
    )
    for name in ("NONE", "Everything", "peer"):
        speeds = [workload.config.steps_per_update / each for each in times[name]]
        row(f"Steps a second, {name}, {workload.name}", spread(speeds, 0))


if __name__ == "__main__":
    for workload, updates, rounds in ((SMALL, 30, 30), (MEDIUM, 10, 15)):
        if workload.name in (sys.argv[1:] or [workload.name]):
            measure(workload, updates, rounds)
