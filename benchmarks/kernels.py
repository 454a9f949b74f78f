"""How many kernels a small update launches, and what a dispatch of many updates would save."""

import json
import re
from functools import partial

import jax

from benchmarks.measuring import interleaved, ratios, row, seconds, spread
from benchmarks.training import program_for
from benchmarks.workloads import SMALL, everything
from rollscope import ALL, NONE, MetricsCallback, Monitor

NO_WORK = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
IN_ONE_DISPATCH = 10


def launches(compiled):
    """Loops count once for each trip, and a conditional as its busier branch."""
    blocks = re.findall(
        r"^(?:ENTRY )?(%\S+) \([^\n]*\{\n(.*?)^\}", compiled.as_text(), re.MULTILINE | re.DOTALL
    )
    bodies = dict(blocks)

    def of_instruction(line):
        operation = re.search(r" ([a-z-]+)\(", line.partition(" = ")[2])[1]
        if operation not in ("while", "conditional", "call"):
            return operation not in NO_WORK
        inner = [of_body(name) for name in re.findall(r"%[\w.-]+", line) if name in bodies]
        if operation == "while":
            settings = json.loads(line.partition("backend_config=")[2] or "{}")
            return int(settings["known_trip_count"]["n"]) * sum(inner)
        return max(inner)

    def of_body(name):
        return sum(of_instruction(line) for line in bodies[name].splitlines() if " = " in line)

    return of_body(blocks[-1][0])


def kernels(metrics):
    program = program_for(SMALL, Monitor([metrics]))
    update, drain = program.update.lower(*program.shapes), program.drain.lower(program.shapes[1])
    return launches(update.compile()), launches(drain.compile())


def one_dispatch_against_many():
    program = program_for(SMALL, Monitor([everything(report_every="auto")]))
    states = program.init()

    @partial(jax.jit, donate_argnums=0)
    def together(states):
        return jax.lax.scan(
            lambda states, _: (program.update(*states)[:2], None), states, length=IN_ONE_DISPATCH
        )[0]

    def one_by_one(states):
        for _ in range(IN_ONE_DISPATCH):
            states = program.update(*states)[:2]
        return states

    def advance(updates):
        nonlocal states
        states = jax.block_until_ready(updates(states))

    ways = {way: partial(seconds, partial(advance, way)) for way in (together, one_by_one)}
    interleaved(ways, 1)
    times = interleaved(ways, 15)
    row(
        f"{IN_ONE_DISPATCH} updates in one dispatch ÷ one by one",
        spread(ratios(times[together], times[one_by_one]), 3),
    )


if __name__ == "__main__":
    bare = kernels(MetricsCallback(NONE))
    row("Kernels of an update, NONE", f"{bare[0]:,}")
    for name, metrics in (("ALL", MetricsCallback(ALL)), ("Everything", everything())):
        update, report = (ours - theirs for ours, theirs in zip(kernels(metrics), bare, strict=True))
        row(f"Kernels that {name} adds", f"{update:,} to an update", f"{report:,} to a report")
    one_dispatch_against_many()
