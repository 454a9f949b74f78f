"""`python -m benchmarks.diagnosis [SEED [bugs|sound]]` prints each miss and false alarm, and the score."""

import logging
import random
import statistics
import sys

from benchmarks.diagnosis.cases import BUGS, HEALTHY
from benchmarks.diagnosis.envs import ENVS
from benchmarks.diagnosis.runs import alarms_in, departures_in, names, records_of
from benchmarks.measuring import row

LONG = 200
RETURN = "episode/return/mean"


def show(case, alarms):
    print(
        f"{case}: {', '.join(f'{alarm.name} at {update}' for update, alarm in alarms) or 'silence'}",
        flush=True,
    )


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
    cases = [(name,) for name in HEALTHY] + [tuple(rng.sample(HEALTHY, 3)) for _ in range(100 - len(HEALTHY))]
    loud = departing = 0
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
            if departures := departures_in(records):
                print(
                    f"Departure with {' + '.join(case)} on {env}, seed {100 * seed + index}: {departures[0]}",
                    flush=True,
                )
                departing += 1
    row(f"Healthy runs of {LONG} updates with any alarm", f"{loud} of {len(ENVS) * len(cases)}")
    row("Those in which a stage departs", f"{departing} of {len(ENVS) * len(cases)}")


logging.getLogger("rollscope").setLevel(logging.ERROR)
first_seed = int(sys.argv[1]) if sys.argv[1:] else 0
if "sound" not in sys.argv:
    planted(range(first_seed, first_seed + 3))
if "bugs" not in sys.argv:
    healthy(first_seed)
