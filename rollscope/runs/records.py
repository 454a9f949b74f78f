"""One stored run as the records that its diagnosis reads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.host.scores import RETURN
from rollscope.core.records import Alarm, CheckState, Record, StageState
from rollscope.loggers.jsonl import Line, read_runs
from rollscope.runs.libraries import CLEANRL, TAGS
from rollscope.runs.loading import files_under, load, progress
from rollscope.runs.run import Curve, Run

_REPORTS = 50


def records_in(path: Path) -> list[tuple[list[Record], Mapping[str, object]]]:
    """Return the records and the hyperparameters of the run at a path, or of each in a joined file."""
    files, *others = sorted(files_under([path], []), key=lambda files: files.place)
    if others and files.place.resolve() != path.expanduser().resolve():
        raise InputError(f"{path} holds {len(others) + 1} runs. Name one run, such as {files.place}.")
    with progress([files]) as opener:
        stored = read_runs(files.jsonl, Line, opener) if files.jsonl else []
    for number, run in enumerate(stored if len(stored) > 1 else (), start=1):
        for line in run.lines:
            line.group = f"#{number} {line.group}".strip()
    if stored:
        return [([line.record() for line in run.lines], run.latest.config) for run in stored]
    runs, _ = load(files)
    if len({run.source for run in runs}) > 1:
        raise InputError(f"{path} holds several runs. Name one run, such as {min(files.events)}.")
    return [([record for run in runs for record in _records_of(run, runs)], {})]


def _records_of(run: Run, runs: Sequence[Run]) -> Iterator[Record]:
    scalars: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for key, (steps, values) in (_as_reports(run) if run.library == CLEANRL else run.curves).items():
        for step, value in zip(steps.tolist(), values.tolist(), strict=True):
            scalars[step][key] = value
    checks: defaultdict[int, list[CheckState]] = defaultdict(list)
    stages: defaultdict[int, list[StageState]] = defaultdict(list)
    for states in run.states:
        checks[states.step] += states.checks
        stages[states.step] += states.stages
    for step in sorted({*scalars, *stages, *(step for step, _ in run.alarms.values())}):
        yield Record(
            step,
            scalars[step],
            alarms=[Alarm(name, message) for name, (at, message) in run.alarms.items() if at == step],
            checks=checks[step],
            stages=stages[step],
            num_runs=1 if run.member is None else len(runs),
            group=run.group,
            seed=run.member,
            settings=run.settings,
        )


def _as_reports(run: Run) -> dict[str, Curve]:
    """Gather CleanRL's single episodes into reports, which show how much episodes differ."""
    edges = np.unique(np.linspace(0, run.last_step, _REPORTS + 1)[1:].round().astype(int))
    curves = {}
    for key in TAGS[CLEANRL].keys() & run.curves.keys():
        reports, firsts = np.unique(np.searchsorted(edges, run.curves[key].steps), return_index=True)
        parts = np.split(run.curves[key].values, firsts[1:])
        for statistic in ("mean", "std", "min", "max") if key == RETURN else ("mean",):
            with np.errstate(all="ignore"):
                values = np.array([getattr(part, statistic)() for part in parts])
            curves[key.replace("/mean", f"/{statistic}")] = Curve(edges[reports], values)
    return curves
