"""`load_runs` on 100,000 reports of 250 keys, beside a loop of `json.loads`."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import interleaved, ratios, row, seconds, spread
from rollscope import Record, load_runs
from rollscope.loggers import JsonlLogger, RunInfo

KEYS = [f"layers/actor/{index}/grad_norm" for index in range(250)]


def store(file):
    logger, rng = JsonlLogger(file), np.random.default_rng(0)
    logger.start(RunInfo())
    for step in range(100_000):
        logger.write(Record(step, dict(zip(KEYS, rng.random(len(KEYS), np.float32).tolist(), strict=True))))
    logger.close()


def parse(file):
    with file.open("rb") as lines:
        for line in lines:
            json.loads(line)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        store(file := Path(folder, "metrics.jsonl"))
        loads = {
            "json": lambda: seconds(lambda: parse(file)),
            "All keys": lambda: seconds(lambda: load_runs(file)),
            "Two keys": lambda: seconds(lambda: load_runs(file, keys=KEYS[:2])),
        }
        times = interleaved(loads, 3)
        print(f"{file.stat().st_size / 1e6:,.0f} MB")
    for name in ("All keys", "Two keys"):
        row(name, spread(times[name], 1), spread(ratios(times["json"], times[name]), 1))
