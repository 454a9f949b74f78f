"""A monitor's callbacks, each with a unique name, and how their values become keys."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rollscope.core.callback import Callback, Preset, RunFollower, Signals
from rollscope.core.errors import InputError
from rollscope.core.records import Alarm, CheckState, Histogram, Record, StageState
from rollscope.reducers.columns import Columns, columns_of
from rollscope.reducers.percentiles import checked_percentiles
from rollscope.reducers.reducer import Reducer
from rollscope.reducers.stats import Series, Stats, Summary
from rollscope.reducers.tree import Tree, named_leaves


@dataclass(frozen=True)
class Member:
    name: str
    callback: Callback
    keeps: Callable[[str], bool] = lambda key: True

    @property
    def places(self) -> set[str]:
        return {path.split(".")[0] for path in (*self.callback.needs, *self.callback.uses)}

    def overrides(self, method: str) -> bool:
        return getattr(type(self.callback), method) is not getattr(Callback, method)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"Raised in the rollscope callback {self.name}.")
            raise

    def observe(self, carry: Tree, signals: Signals) -> tuple[Tree, list[Columns], dict[str, Reducer]]:
        """Run the traced half. Arrays of which no key is kept are dropped here, so that they cost nothing."""
        (place,) = signals.given
        columns: list[Columns] = []
        reducers = {}
        with self.blamed():
            carry, values = self.callback.observe(carry, signals)
            if not isinstance(values, Mapping):
                raise TypeError(f"Expected a mapping of keys to arrays, not {type(values).__name__}.")
            private = Series("", owner=self.name, place=place, latest=self.callback.latest_only)
            percentiles = checked_percentiles(self.callback.percentiles)
            logged = replace(private, percentiles=percentiles, histogram=self.callback.histograms)
            named = named_leaves(values, is_leaf=lambda node: isinstance(node, Stats | Reducer))
            for key, value in named.items():
                if isinstance(value, Reducer):
                    reducers[key] = value
                    continue
                stats = value if isinstance(value, Stats) else Stats(value)
                if _is_private(key):
                    columns += columns_of(stats, replace(private, name=key))
                else:
                    columns += columns_of(stats, replace(logged, name=key), self.keeps)
        return carry, columns, reducers

    def summarize(self, window: Mapping[str, object], run: int) -> Record:
        """Run the host half."""
        with self.blamed():
            if isinstance(self.callback, RunFollower):
                record = record_of(self.callback.summarize_run(window, run))
            else:
                record = record_of(self.callback.summarize(window))
        for entries in record.entries():
            for key in [key for key in entries if not self.keeps(key)]:
                del entries[key]
        return record


def record_of(values: Mapping[str, object]) -> Record:
    """Make a record of named values, with each summary spread over its keys."""
    record = Record(step=0)
    for key, value in values.items():
        if _is_private(key) and not isinstance(value, Alarm | CheckState | StageState):
            continue
        if isinstance(value, Summary):
            record.scalars.update(value.scalars(key))
            if value.bin_counts:
                record.histograms[key] = Histogram.between(value.min, value.max, value.bin_counts)
        else:
            record.add({key: value})
    return record


def _is_private(key: str) -> bool:
    return key.startswith("_")


def members_of(callbacks: Iterable[Callback]) -> dict[str, Member]:
    """Replace presets by their parts, and name each by its class, numbered from the second of a kind."""
    members: dict[str, Member] = {}
    seen: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise InputError(f"Expected an instance of rollscope.Callback, not {callback!r}.")
        for part in callback.parts if isinstance(callback, Preset) else [callback]:
            kind = type(part).__name__
            seen[kind] += 1
            member = Member(kind if seen[kind] == 1 else f"{kind}#{seen[kind]}", part)
            if isinstance(part.needs, str) or isinstance(part.uses, str):
                raise InputError(f'`needs` and `uses` of {kind} must be tuples, such as ("rollout.obs",).')
            if (member.overrides("measure") or member.overrides("observe")) and not member.places:
                raise InputError(f'{kind} must say what it observes, such as needs = ("rollout.obs",).')
            members[member.name] = (
                replace(member, keeps=callback.keeps) if isinstance(callback, Preset) else member
            )
    return members


def check_distinct(keys: Iterable[tuple[Member, str]]) -> None:
    owners: dict[str, str] = {}
    for member, key in keys:
        if _is_private(key) or not member.keeps(key):
            continue
        if key in owners:
            raise InputError(f"{owners[key]} and {member.name} both log {key!r}. Rename one, or drop one.")
        owners[key] = member.name
