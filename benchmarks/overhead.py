"""What logging everything costs, end to end; and our speed with it beside the peers' without."""

import sys
from functools import partial

from benchmarks.measuring import interleaved, ratios, row, spread
from benchmarks.peers import NnxPpo, PureJaxRL
from benchmarks.training import Training
from benchmarks.workloads import MEDIUM, SMALL, everything
from rollscope import NONE, MetricsCallback

AUTO = 'Everything, "auto"'


def measure(workload, updates, rounds):
    ours = {
        "NONE": Training(workload, MetricsCallback(NONE), trackers=()),
        AUTO: Training(workload, everything(report_every="auto")),
        "Everything at every update": Training(workload, everything()),
    }
    peers = {"nnx-ppo": NnxPpo(workload)}
    if workload is SMALL and PureJaxRL.folder:
        peers["PureJaxRL"] = PureJaxRL(workload, updates)
    elif workload is SMALL:
        print("To compare with PureJaxRL, set ROLLSCOPE_PUREJAXRL to a clone of it.")
    # Under "auto", a block is one report's updates.
    blocks = {name: partial(run.timed, 1 if name == AUTO else updates) for name, run in ours.items()}
    times = interleaved(blocks, rounds)
    for name in list(ours)[1:]:
        row(f"{name} ÷ NONE, {workload.name}", spread(ratios(times[name], times["NONE"]), 3))
    row(f'Updates in the last report under "auto", {workload.name}', str(ours[AUTO].updates_in_block))
    row(f"Milliseconds an update, NONE, {workload.name}", spread([1e3 * each for each in times["NONE"]], 0))

    theirs = {name: partial(peer.timed, updates) for name, peer in peers.items()}
    times = interleaved({AUTO: blocks[AUTO], **theirs}, rounds // 4)
    for name in peers:
        row(f'Our speed with "auto" ÷ {name}\'s, {workload.name}', spread(ratios(times[name], times[AUTO])))
    for run in ours.values():
        run.close()


if __name__ == "__main__":
    for workload, updates, rounds in ((SMALL, 10, 40), (MEDIUM, 3, 20)):
        if workload.name in (sys.argv[1:] or [workload.name]):
            measure(workload, updates, rounds)
