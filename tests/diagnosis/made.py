"""Records of runs whose course is known, drawn from episodes so that their statistics agree."""

import numpy as np

from rollscope.core.records import Record
from rollscope.diagnosis.findings.history import Histories
from rollscope.diagnosis.summary import diagnoses_of

STEPS_A_REPORT = 4096
RISING = np.interp(np.arange(100), [0, 50], [20, 400])
FLAT = np.full(100, 20.0)
COLLAPSING = np.interp(np.arange(100), [0, 40, 59, 60], [20, 400, 400, 10])
USUAL = {"policy/approx_kl/mean": 0.005, "learning_rate": 3e-4, "policy/entropy/mean": 0.5}


def skewed(rng, level, count):
    """As in CartPole, the best episodes are far above the usual one."""
    return rng.gamma(4, level / 4, count)


def exact(rng, level, count):
    return np.full(count, level)


def records_of(levels, others=USUAL, *, draw=skewed, episodes=30, run=0, num_runs=1, luck=0):
    """A record for each level of the return. Each of `others` is one value, or one for each record."""
    rng, records = np.random.default_rng([run, luck]), []
    for index, level in enumerate(levels):
        returns = draw(rng, level, episodes)
        scalars = {
            f"episode/return/{each}": getattr(np, each)(returns) for each in ("mean", "std", "min", "max")
        }
        scalars |= {key: np.broadcast_to(value, len(levels))[index] for key, value in others.items()}
        records.append(Record((index + 1) * STEPS_A_REPORT, run=run, num_runs=num_runs).add(scalars))
    return records


def seeds_of(*courses):
    runs = [records_of(levels, run=run, num_runs=len(courses)) for run, levels in enumerate(courses)]
    return [record for report in zip(*runs, strict=True) for record in report]


def history_of(records):
    history = Histories()
    for record in records:
        history.add(record)
    return history


def diagnosed(records, **config):
    (diagnosis,) = diagnoses_of(history_of(records), config)
    return diagnosis


def names(records, **config):
    return [finding.name for finding in diagnosed(records, **config).findings]
