"""What the host remembers of each run, so that an alarm fires once and again only after it has cleared."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from rollscope.core.records import StageState
from rollscope.diagnosis.alarms import AlarmName
from rollscope.diagnosis.config import HealthConfig
from rollscope.diagnosis.notes import NOTE, Notes, Row
from rollscope.diagnosis.sample import Sample
from rollscope.diagnosis.stages import KEPT_SAMPLES, StageMemory, replay
from rollscope.diagnosis.watches import WATCHES

_KEPT_REPORTS = 32
_KEPT_RUNS = 64
"""How many runs may take turns with one monitor, in the place of each seed, and still be remembered."""


class Latch(NamedTuple):
    """The updates at which a watch last found no fault, last found one, and fired. -1 is never."""

    good: int = -1
    bad: int = -1
    fired: int = -1


class Memory(msgspec.Struct):
    """One run, up to the signal that was its `tick`-th.

    Attributes:
        bugs: The alarms that the stages have raised. They lie in the loop's structure, and never clear.
        stages: What the stages remember beyond their `samples`.
    """

    tick: int = 0
    latches: dict[str, Latch] = {}
    notes: Notes = msgspec.field(default_factory=Notes)
    bugs: tuple[str, ...] = ()
    stages: dict[str, StageMemory] = {}
    samples: tuple[Sample, ...] = ()

    @property
    def standing(self) -> set[str]:
        """The alarms that have fired and not cleared."""
        alarms = {watch.check.__name__: watch.alarm for watch in WATCHES}
        return {
            *self.bugs,
            *(alarms.get(name, name) for name, latch in self.latches.items() if latch.fired >= 0),
        }

    def watch(
        self,
        rows: Mapping[str, Sequence[Row]],
        faulty: Collection[int],
        given: Collection[str],
        config: HealthConfig,
    ) -> dict[AlarmName, str]:
        """Run the watches over a report's rows, update by update, and give the alarms that fire.

        Args:
            faulty: Updates that had a value which was not finite.
            given: The paths of the signals that the loop has.
        """
        watches = defaultdict(list)
        for watch in WATCHES:
            if watch.alarm not in (*config.ignore, *self.bugs) and all(path in given for path in watch.needs):
                watches[watch.needs[0].partition(".")[0]].append(watch)
        updates: dict[int, list[tuple[str, Row]]] = defaultdict(list, {update: [] for update in faulty})
        for place, own in rows.items():
            for row in own:
                updates[row["update"]].append((place, row))

        fired: dict[AlarmName, str] = {}
        for update, signals in sorted(updates.items()):
            is_faulty = update in faulty or any(row["nonfinite"] for _, row in signals)
            if self._latch("nonfinite", update, is_faulty, 0, config.patience):
                fired["nonfinite"] = ""
            for place, row in signals:
                if max(row.get("grad_norms", [0])) < 0:  # no gradient step was taken
                    continue
                if place in NOTE:
                    NOTE[place](row, self.notes)
                for alarm, check, _, wait in watches[place]:
                    message = check(row, self.notes, config)
                    wait = config.patience if wait == "patience" else wait
                    if self._latch(check.__name__, update, bool(message), wait, config.patience):
                        fired.setdefault(alarm, message or "")
        return fired

    def _latch(self, name: str, update: int, is_bad: bool, wait: int, patience: int) -> bool:
        """Take in one result of a check, and say whether the alarm fires."""
        good, bad, fired = self.latches.get(name, (-1, -1, -1))
        good = good if is_bad else update
        if good >= bad and update - bad > patience:
            fired = -1
        # Checks may be far apart, so one alone does not show that a fault has lasted.
        fires = is_bad and fired < 0 and update - good >= wait and (wait <= 1 or bad > good)
        self.latches[name] = Latch(good, update if is_bad else bad, update if fires else fired)
        return fires

    def replay(
        self,
        samples: Iterable[Sample],
        settings: Mapping[str, object],
        improved: bool | None,
        config: HealthConfig,
    ) -> tuple[dict[AlarmName, str], list[StageState]]:
        """Replay each new sample, and give the alarms that are new and the state of each stage."""
        fired: dict[AlarmName, str] = {}
        states: list[StageState] = []
        for sample in samples:
            # A report in the middle of an update brings that update's sample twice.
            earlier = [each for each in self.samples if each.update != sample.update]
            self.samples = (*earlier, sample)[-KEPT_SAMPLES:]
            alarms, stages, self.stages = replay(
                self.samples,
                config=settings,
                improved=improved,
                ignore=config.ignore,
                memory=self.stages,
            )
            new = {name: message for name, message in alarms.items() if name not in self.standing}
            fired, self.bugs, states = fired | new, (*self.bugs, *new), states + stages
        return fired, states


class Memories:
    """Each run's memory after its last few reports, and after each at which its standing alarms changed.

    A report starts from the latest memory that precedes it. So a packet gives the same alarms when it is
    decoded twice, and a run that is rolled back or started anew owes nothing to what followed.
    """

    def __init__(self) -> None:
        self._runs: dict[str, list[Memory]] = {}

    def for_report(self, run: str, first_tick: int) -> Memory:
        """Give the memory that a report is to bring up to date. A run is named `{index}:{fingerprint}`."""
        if run not in self._runs:
            # Nothing says that a run has finished, since any carry may go on. The longest silent are dropped.
            index = run.partition(":")[0]
            for other in [each for each in self._runs if each.startswith(f"{index}:")][: 1 - _KEPT_RUNS]:
                del self._runs[other]
        kept = self._runs[run] = self._runs.pop(run, [])
        while kept and kept[-1].tick >= first_tick:
            kept.pop()
        if len(kept) > 1:
            kept[-2].samples = ()  # they are large
        if len(kept) > _KEPT_REPORTS and kept[-_KEPT_REPORTS].standing == kept[-_KEPT_REPORTS - 1].standing:
            del kept[-_KEPT_REPORTS]
        last = kept[-1] if kept else Memory()
        kept.append(msgspec.structs.replace(last, latches=dict(last.latches), notes=copy.copy(last.notes)))
        return kept[-1]

    def saved(self, tick: int | None = None) -> dict[str, object]:
        """Give each run's latest memory up to that tick, as JSON values and without its samples."""
        latest = {
            run: msgspec.structs.replace(memory, samples=())
            for run, kept in self._runs.items()
            for memory in kept
            if tick is None or memory.tick <= tick
        }
        return msgspec.to_builtins(latest)

    def load(self, saved: Mapping[str, object]) -> None:
        self._runs |= {run: [memory] for run, memory in msgspec.convert(saved, dict[str, Memory]).items()}
