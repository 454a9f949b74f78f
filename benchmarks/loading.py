"""`load_runs` beside a loop of `json.loads`, and on event files beside tbparse, if that is installed.

Give `jsonl` or `events` to run only that half. It counts CPU time.
"""

import importlib.util
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import interleaved, ratios, row, spread
from rollscope import Record, load_runs
from rollscope.loggers import JsonlLogger, RunInfo
from rollscope.loggers.event_files import Event, framed

KEYS = [f"layers/actor/{index}/grad_norm" for index in range(250)]


def timed(work):
    def measure():
        start = time.process_time()
        work()
        return time.process_time() - start

    return measure


def jsonl(folder):
    """Load 100,000 reports of 250 keys."""
    logger, rng = JsonlLogger(file := folder / "metrics.jsonl"), np.random.default_rng(0)
    logger.start(RunInfo())
    for step in range(100_000):
        logger.write(Record(step, dict(zip(KEYS, rng.random(len(KEYS), np.float32).tolist(), strict=True))))
    logger.close()

    def parse():
        with file.open("rb") as lines:
            for line in lines:
                json.loads(line)

    loads = {"All keys": lambda: load_runs(file), "Two keys": lambda: load_runs(file, keys=KEYS[:2])}
    times = interleaved({name: timed(work) for name, work in {**loads, "json": parse}.items()}, 3)
    print(f"{file.stat().st_size / 1e6:,.0f} MB")
    for name in loads:
        row(name, spread(times[name], 1), spread(ratios(times["json"], times[name]), 1))


def events(folder):
    """Load a million points of ten tags, each in an event of its own, as PyTorch's writer stores them."""
    with (folder / "events.out.tfevents.1.host").open("wb") as file:
        for index, value in enumerate(np.random.default_rng(0).random(1_000_000).tolist()):
            summary = {"value": [{"tag": KEYS[index % 10], "simple_value": value}]}
            file.write(framed(Event(wall_time=time.time(), step=index // 10, summary=summary)))
    loads = {"rollscope": lambda: load_runs(folder)}
    if importlib.util.find_spec("tbparse"):
        from tbparse import SummaryReader

        loads["tbparse"] = lambda: SummaryReader(str(folder)).scalars
    times = interleaved({name: timed(work) for name, work in loads.items()}, 3)
    for name in loads:
        row(name, spread(times[name], 1), spread(ratios(times[name], times["rollscope"]), 1))


if __name__ == "__main__":
    for half in (jsonl, events):
        if half.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                half(Path(folder))
