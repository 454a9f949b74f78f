"""Stored runs for the tests, and the command that ranks them."""

import json

from rollscope.cli import main
from rollscope.core.host.delivery import Delivery
from rollscope.core.records import Record
from rollscope.loggers import JsonlLogger, RunInfo

KEY = "episode/return/mean"
STEPS = range(10, 101, 10)


def store(folder, curve, steps=STEPS, *, info=(), loggers=(), **config):
    """`curve` is a return, or a function of the step that gives a return or all that is logged."""
    loggers = loggers or [JsonlLogger(folder / "metrics.jsonl")]
    with Delivery(loggers, RunInfo(config, **dict(info))) as delivery:
        for step in steps:
            values = curve(step) if callable(curve) else curve
            delivery.send(Record(step).add(values if isinstance(values, dict) else {KEY: values}))


def store_seeds(folder, curves, steps=STEPS, **config):
    for seed, curve in enumerate(curves):
        store(folder / str(seed), curve, steps, seed=seed, **config)


class Ranked:
    """What `plot --json` says."""

    def __init__(self, capsys, *arguments):
        capsys.readouterr()
        assert main(["plot", *map(str, arguments), "--json"]) == 0
        said = json.loads(capsys.readouterr().out, parse_constant=ValueError)
        self.groups, self.notes = said["groups"], "\n".join(said["notes"])

    def column(self, field):
        return [group[field] for group in self.groups]

    @property
    def rows(self):
        return [(group["name"], group["seeds"], group["score"]) for group in self.groups]
