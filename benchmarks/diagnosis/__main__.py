"""`python -m benchmarks.diagnosis [FIRST_SEED]` prints each miss and false alarm, and then the score."""

import random
import statistics
import sys

from benchmarks.diagnosis.cases import BUGS, HEALTHY
from benchmarks.diagnosis.envs import ENVS
from benchmarks.diagnosis.runs import alarms_in, names, records_of
from benchmarks.measuring import row

LONG = 200
RETURN = "episode/return/mean"


def show(case, alarms):
    print(f"{case}: {', '.join(f'{alarm.name} at {update}' for update, alarm in alarms) or 'silence'}")


def planted(seeds):
    runs, named, first = 0, [], 0
    for name, bug in BUGS.items():
        for env in bug.envs:
            for seed in seeds:
                alarms, runs = alarms_in(records_of(env, name, seed=seed)), runs + 1
                if not names(bug, alarms):
                    show(f"Missed {name} on {env}, seed {seed}", alarms)
                    continue
                named.append(min(update for update, alarm in alarms if alarm.name == bug.alarm))
                first += alarms[0][1].name == bug.alarm
    row(f"{len(BUGS)} bugs named within 40 updates", f"{len(named)} of {runs} runs")
    row("Named by the run's first alarm", f"{first} of {runs} runs")
    row("Updates until it is named, median", f"{statistics.median(named):.0f}")


def healthy(seed):
    """Each variation alone on each env, and then three at a time."""
    rng = random.Random(seed)
    cases = [(name,) for name in HEALTHY] + [tuple(rng.sample(HEALTHY, 3)) for _ in range(9)]
    loud = 0
    for env in ENVS:
        for index, case in enumerate(cases):
            records = records_of(env, *case, seed=100 * seed + index, updates=LONG)
            if alarms := alarms_in(records):
                returns = [each.scalars[RETURN] for each in records[: alarms[0][0]] if RETURN in each.scalars]
                course = (
                    f", whose return went to {max(returns):.3g} and then {returns[-1]:.3g}" if returns else ""
                )
                show(f"Alarm with {' + '.join(case)} on {env}{course}", alarms)
                loud += 1
    row(f"Healthy runs of {LONG} updates with any alarm", f"{loud} of {len(ENVS) * len(cases)}")


first_seed = int(sys.argv[1]) if sys.argv[1:] else 0
planted(range(first_seed, first_seed + 3))
healthy(first_seed)
