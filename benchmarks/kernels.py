"""How many kernels the trainer compiles for a small update and its report, and how many it launches."""

import json
import re

import numpy as np

from benchmarks.measuring import row
from benchmarks.training import program_for
from benchmarks.workloads import SMALL, everything
from rollscope import ALL, NONE, MetricsCallback, Monitor

NO_WORK = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")


def kernels_in(compiled):
    """Count those compiled and those launched: a loop's for each trip, and a conditional's busier branch."""
    pattern = r"^(?:ENTRY )?(%\S+) \([^\n]*\{\n(.*?)^\}"
    blocks = re.findall(pattern, compiled.as_text(), re.MULTILINE | re.DOTALL)
    bodies = dict(blocks)

    def of_instruction(line):
        operation = re.search(r" ([a-z-]+)\(", line.partition(" = ")[2])[1]
        if operation not in ("while", "conditional", "call"):
            return np.array([operation not in (*NO_WORK, "copy"), operation not in NO_WORK], int)
        inner = np.array([of_body(name) for name in re.findall(r"%[\w.-]+", line) if name in bodies])
        if operation != "while":
            return np.array([inner[:, 0].sum(), inner[:, 1].max()])
        settings = json.loads(line.partition("backend_config=")[2] or "{}")
        return inner.sum(axis=0) * [1, int(settings["known_trip_count"]["n"])]

    def of_body(name):
        return sum(of_instruction(line) for line in bodies[name].splitlines() if " = " in line)

    return of_body(blocks[-1][0])


def kernels(metrics):
    """Count the kernels that are compiled, those that an update launches, and those that a report does."""
    traced = program_for(SMALL, Monitor([metrics])).trace()
    counts = {name: kernels_in(each.lower().compile()) for name, each in traced if name != "init"}
    update = sum(each for name, each in counts.items() if name not in ("start", "drain"))
    return np.array([sum(counts.values())[0], update[1], counts["drain"][1]])


if __name__ == "__main__":
    bare = kernels(MetricsCallback(NONE))
    row("`NONE`", *map("{:,}".format, bare))
    for name, metrics in (
        ("`ALL`", MetricsCallback(ALL)),
        ('Everything with `"auto"`', everything(report_every="auto")),
    ):
        row(f"{name} adds", *map("{:,}".format, kernels(metrics) - bare))
