"""Judges one report of one run, from the rows and samples that the device recorded."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rollscope.core.records import Alarm, CheckState, StageState
from rollscope.diagnosis.alarms import causes_first
from rollscope.diagnosis.algorithms import could_give
from rollscope.diagnosis.config import HealthConfig
from rollscope.diagnosis.memory import Memories
from rollscope.diagnosis.nonfinite import blame
from rollscope.diagnosis.notes import Row
from rollscope.diagnosis.sample import Arrays, Sample
from rollscope.diagnosis.watches import WATCHES


class Evidence(NamedTuple):
    """What was recorded of one signal. Each array has a leading axis of rows.

    Attributes:
        rows: One for each update, whose index is its `key`.
        fault: The report's first NaN or infinity, if there was one.
        names: Of the layers or parameter arrays that the rows' lists go by.
        given: The paths that the loop gives of this signal.
    """

    rows: Arrays
    fault: Arrays
    names: tuple[str, ...]
    given: tuple[str, ...]


def judge(
    signals: Mapping[str, Evidence],
    sample_parts: Mapping[str, Arrays],
    memories: Memories,
    run: int,
    settings_of: Callable[[int], Mapping[str, object]],
    config: HealthConfig,
) -> list[Alarm | CheckState | StageState]:
    """Run the watches and replay the new samples. `signals` come in the order in which data flows."""
    given = frozenset(path for each in signals.values() for path in each.given)

    def rows_of(columns: Arrays, names: tuple[str, ...]) -> list[Row]:
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True), names=names, given=given) for row in rows]

    rows = {
        place: rows_of({"update": each.rows["key"], **each.rows}, each.names)
        for place, each in signals.items()
    }
    if not (ticks := sorted((row["tick"], row["origin"]) for own in rows.values() for row in own)):
        return []
    (first_tick, _), (last_tick, origin) = ticks[0], ticks[-1]
    memory = memories.for_report(f"{run}:{origin}", first_tick)
    samples, memory.tick = _samples_between(sample_parts, memory.tick, last_tick), last_tick

    faults = {place: row for place, each in signals.items() for row in rows_of(each.fault, each.names)}
    faulty = [fault["update"] for fault in faults.values()]  # a long report may have lost their rows
    messages = memory.watch(rows, faulty, given, config)
    states: list[CheckState | StageState] = []
    if "nonfinite" in messages:
        messages["nonfinite"] = blame(faults)
    if samples:
        improved = memory.notes.improved if "rollout" in given else None
        bugs, stages = memory.replay(samples, settings_of(run), improved, config)
        messages, states = messages | bugs, [*stages, *_checks_not_run(given, config)]
    return [*(causes_first(messages, memory.standing) if messages else ()), *states]


def _checks_not_run(given: Collection[str], config: HealthConfig) -> Iterator[CheckState]:
    """Name the fewest signals that would let each idle watch run."""
    lacking = defaultdict(list)
    for watch in WATCHES:
        lacking[watch.alarm].append([path for path in watch.needs if path not in given])
    for alarm, ways in lacking.items():
        fewest = min(ways, key=len)
        if (
            fewest
            and alarm not in config.ignore
            and all(could_give(path, given.__contains__) for path in fewest)
        ):
            yield CheckState(alarm, "not run", ", ".join(fewest))


def _samples_between(parts: Mapping[str, Arrays], first_tick: int, last_tick: int) -> list[Sample]:
    """Put together the samples to which something was added after the first tick and up to the last."""
    found: dict[int, dict[str, Arrays]] = defaultdict(dict)
    for name, ring in parts.items():
        slots = np.argsort(ring["key"])[np.count_nonzero(ring["key"] == 0) :]
        ticks, updates = ring["_tick"][slots], ring["_update"][slots]
        for update in set(updates[(first_tick < ticks) & (ticks <= last_tick)].tolist()):
            found[update][name] = {field: column[slots[updates == update]] for field, column in ring.items()}
    return [_sample(update, found[update]) for update in sorted(found)]


def _sample(update: int, parts: Mapping[str, Arrays]) -> Sample:
    def arrays(part: str, rows: int | slice = slice(None)) -> dict[str, np.ndarray]:
        columns = parts.get(part, {}).items()
        return {name: np.asarray(each[rows], np.float64) for name, each in columns if each.dtype.kind == "f"}

    params, optimiser = arrays("params", 0), arrays("optimiser")
    if (total := params.pop("update_sum", None)) is not None and "update" in optimiser:
        optimiser["update_sum"] = total
    stepped = parts.keys() & {"minibatches", "optimiser"}
    return Sample(
        update=update,
        rollout=arrays("rollout", 0),
        num_steps=1 + max((int(parts[name]["_step"][-1]) for name in stepped), default=-1),
        minibatches=arrays("minibatches"),
        kept_steps=parts["minibatches"]["_step"].tolist() if "minibatches" in parts else [],
        steps=arrays("steps"),
        optimiser=optimiser,
        params=params,
    )
