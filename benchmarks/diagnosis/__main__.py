"""`python -m benchmarks.diagnosis [SEED [bugs|sound]]` prints each miss and false alarm, and the score."""

import argparse
import logging
import random
import statistics

import numpy as np

from benchmarks.diagnosis.cases import BUGS, HEALTHY
from benchmarks.diagnosis.envs import ENVS
from benchmarks.diagnosis.runs import alarms_in, departures_in, names, records_of
from benchmarks.measuring import row
from rollscope.diagnosis.alarms import EFFECTS

LONG, CASES = 200, 104
RETURN = "episode/return/mean"


def listed(alarms):
    return ", ".join(f"{alarm.name} at {update}" for update, alarm in alarms) or "no alarm"


def planted(seeds, envs):
    runs, named, first = 0, [], 0
    for name, bug in BUGS.items():
        for env in filter(envs.__contains__, bug.envs):
            for seed in seeds:
                alarms, runs = alarms_in(records_of(env, name, seed=seed)), runs + 1
                if not names(bug, alarms):
                    row(f"Missed {name} on {env}, seed {seed}", listed(alarms))
                    continue
                named.append(min(update for update, alarm in alarms if alarm.name == bug.alarm))
                first += alarms[0][1].name == bug.alarm
    row(f"{len(BUGS)} bugs named within 40 updates", f"{len(named)} of {runs} runs")
    row("Named by the run's first alarm", f"{first} of {runs} runs")
    row("Updates until it is named, median", f"{statistics.median(named):.0f}")


def course_of(records):
    """Give the mean return in each twentieth of the run."""
    returns = [each.scalars[RETURN] for each in records if RETURN in each.scalars]
    return np.array([part.mean() for part in np.array_split(returns, 20)])


def has_collapsed(course):
    """Tell whether the return ever fell by three quarters of its range, and by half of its size."""
    fall = (np.maximum.accumulate(course) - course).max()
    return fall > max(0.75 * np.ptp(course), 0.5 * abs(course).max())


def sound(seed, envs, part):
    """Run each variation alone on each env, and then three at a time.

    A run that collapses and has alarms for just such symptoms is not sound, and is listed but not counted.
    """
    rng = random.Random(seed)
    cases = [(name,) for name in HEALTHY] + [
        tuple(rng.sample(HEALTHY, 3)) for _ in range(CASES - len(HEALTHY))
    ]
    results = []
    for env in envs:
        for index, case in list(enumerate(cases))[slice(*part)]:
            records = records_of(env, *case, seed=100 * seed + index, updates=LONG)
            alarms, departures, course = alarms_in(records), departures_in(records), course_of(records)
            is_true = alarms and not departures and all(alarm.name in EFFECTS for _, alarm in alarms)
            if not (is_excused := is_true and has_collapsed(course)):
                results.append((bool(alarms), bool(departures)))
            if alarms or departures:
                name = f"{'Collapsed' if is_excused else 'Sound'}: {' + '.join(case)} on {env}, case {index}"
                row(name, listed(alarms), str(departures[:1]), " ".join(f"{each:.2g}" for each in course))
    loud, departing = np.sum(results, axis=0)
    row(f"Sound runs of {LONG} updates with any alarm", f"{loud} of {len(results)}")
    row("Those in which a stage departs", f"{departing} of {len(results)}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("seed", nargs="?", type=int, default=0)
parser.add_argument("only", nargs="?", choices=["bugs", "sound"])
parser.add_argument("--envs", nargs="+", choices=ENVS, default=list(ENVS))
parser.add_argument("--part", nargs=2, type=int, default=(0, CASES), help="the range of sound cases")
options = parser.parse_args()
logging.getLogger("rollscope").setLevel(logging.ERROR)
if options.only != "sound":
    planted(range(options.seed, options.seed + 3), options.envs)
if options.only != "bugs":
    sound(options.seed, options.envs, options.part)
