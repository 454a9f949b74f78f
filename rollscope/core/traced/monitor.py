"""Runs the traced half of callbacks inside a loop, and turns their packets into records."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from rollscope.core.callback import Callback, Preset, Signals
from rollscope.core.errors import InputError
from rollscope.core.records import Record
from rollscope.core.signals.clock import Clock
from rollscope.core.signals.devices import bound_axes, for_any_seed, replica_index, sharded_by_the_compiler
from rollscope.core.signals.rollout import agent_flags
from rollscope.core.traced.intake import by_place, check_names, traceable
from rollscope.core.traced.members import Member, check_distinct, members_of
from rollscope.core.traced.packet import Packet
from rollscope.core.traced.state import IDLE, OBSERVED, STEPPED, Carry, MonitorState
from rollscope.core.traced.window import ARRAYS, ONE_UPDATE, Key, Window, capacity_for
from rollscope.reducers.columns import Columns
from rollscope.reducers.counter import Counter
from rollscope.reducers.reducer import Reducer, choose
from rollscope.reducers.rings import Samples
from rollscope.reducers.statistics import Statistics
from rollscope.reducers.tree import Tree


class Monitor:
    """Statistics for any JAX loop. `init`, `observe` and `drain` are pure; `decode` runs on the host.

    >>> from rollscope import MetricsCallback, Rollout
    >>> monitor = Monitor([MetricsCallback("episodes")])
    >>> rollout = Rollout(reward=jnp.ones((3, 1)), terminated=jnp.array([[False], [True], [False]]))
    >>> state = monitor.observe(monitor.init(rollout=rollout), rollout=rollout)
    >>> state, packet = monitor.drain(state)
    >>> monitor.decode(packet)[0].scalars["episode/return/mean"]
    2.0

    Args:
        autoreset: `"next_step"` when the step after an episode's end is a dummy, as in Gymnasium's
            vector envs. It is then masked for you.
        axis_name: The axis of `shard_map`, `pmap` or `vmap` over which one run's envs are split, or several.
            Statistics cover all of these replicas. Along any other mapped axis lie separate runs. Arrays that
            are sharded under plain `jit` need nothing.
    """

    def __init__(
        self,
        callbacks: Iterable[Callback],
        *,
        autoreset: Literal["same_step", "next_step"] = "same_step",
        axis_name: str | Sequence[str] | None = None,
    ) -> None:
        if autoreset not in ("same_step", "next_step"):
            raise InputError(f"`autoreset` must be 'same_step' or 'next_step', not {autoreset!r}.")
        self.callbacks = tuple(callbacks)
        self.members = members_of(self.callbacks)
        self.places = {place for member in self.members.values() for place in member.places}
        self._presets = [callback for callback in self.callbacks if isinstance(callback, Preset)]
        intervals = {preset.report_every for preset in self._presets} - {1}
        if len(intervals) > 1:
            raise InputError(
                f"Callbacks report together, but `report_every` is {sorted(intervals, key=str)}."
            )
        self.report_every = next(iter(intervals), 1)
        self._skips_dummy_steps, self.axis_name = autoreset == "next_step", axis_name
        self.replica_axes = (axis_name,) if isinstance(axis_name, str) else tuple(axis_name or ())
        self._observe = jax.jit(sharded_by_the_compiler(self._add_signals))
        self._drain = {
            force: jax.jit(sharded_by_the_compiler(partial(self._take_report, force=force)))
            for force in (False, True)
        }

    def init(self, *, step: int = 0, **examples: Tree) -> MonitorState:
        """Make the first state from an example of every signal that `observe` will get.

        Only shapes and dtypes are read, so `jax.ShapeDtypeStruct` will do.

        Args:
            step: Env steps that were taken before.
        """
        examples = traceable(examples)
        check_names(examples, self.places)

        def blank(leaf: Tree) -> jax.Array:
            return jnp.zeros(getattr(leaf, "shape", ()), jnp.result_type(leaf))

        def first_state() -> MonitorState:
            return self._first_state(jax.tree.map(blank, examples), step)

        return jax.jit(sharded_by_the_compiler(first_state))()

    def observe(
        self, state: MonitorState, *, step: int | jax.Array | Counter | None = None, **signals: Tree
    ) -> MonitorState:
        """Add any of the signals that `init` saw to the window.

        Args:
            step: Where the run now is. Without it, rollouts count env steps, and a loop that has none counts
                its updates.
            **signals: `rollout` (a `Rollout`), `minibatch` (a `Minibatch`), `params` (an nnx module, or any
                pytree), `activations` (from `capture_activations`), `optimizer` (the state of a watched
                optimiser), or a signal that your own callback needs.
        """
        signals = traceable(signals)
        if unknown := sorted(signals.keys() - set(state.signals)):
            raise InputError(f"`observe` got {', '.join(unknown)}, of which `init` had no example.")
        counted = step if isinstance(step, Counter | None) else Counter.of(step)
        return self._observe(state, signals, counted)

    def drain(self, state: MonitorState, *, force: bool = False) -> tuple[MonitorState, Packet]:
        """Empty the window into a packet. Call it once after each update.

        With `report_every=n`, only every n-th call does so, and the other packets decode to no record. With
        `"auto"`, every call does, and the `Reporter` merges the packets until a report is due.

        Args:
            force: Report whatever is unreported now, as after a loop's last update.
        """
        return self._drain[bool(force)](state)

    def decode(self, packet: Packet, errors: list[BaseException] | None = None) -> list[Record]:
        """Give a record for each report and seed of a packet, which may be stacked, vmapped or both.

        Args:
            errors: If given, a callback's exception is put here and the other callbacks' values are kept.
        """
        records = []
        for step, run, num_runs, window in packet.unpack():
            record = Record(step, run=run, num_runs=num_runs)
            for name, values in window.result().items():
                try:
                    _absorb(record, self.members[name].summarize(values, run), name)
                except Exception as error:
                    if errors is None:
                        raise
                    errors.append(error)
            records.append(record)
        return records

    def _first_state(self, examples: dict[str, Tree], step: int) -> MonitorState:
        carry = Carry(Clock.start(step), {}, jnp.uint32(0), jnp.uint32(0), None)
        _, places = by_place(
            carry, examples, examples, None, bound_axes(self.replica_axes), self._skips_dummy_steps
        )
        everything = Signals(carry.clock, {place: signals.given[place] for place, signals in places.items()})
        members = self._select(everything)
        for member in members:
            with member.blamed():
                if (own := member.callback.init(everything)) is not None:
                    carry.callbacks[member.name] = jax.tree.map(_strongly_typed, own)
        if self._skips_dummy_steps and everything.rollout:
            carry = carry.replace(resetting=jnp.zeros_like(agent_flags(everything.rollout)[0][0]))

        _, window, samples = _measure(members, carry.callbacks, places)
        series = getattr(window.reducers.get(ARRAYS), "series", ())
        keys = [(one.owner, key) for one in series for key in one.logged_keys()]
        check_distinct((self.members[owner], key) for owner, key in [*keys, *window.reducers] if owner)
        capacity = capacity_for(self.report_every)
        if self.report_every == "auto":  # the reporter keeps the long window
            capacity = capacity._replace(values=ONE_UPDATE.values, updates=32)
        return MonitorState(
            signals=tuple(sorted(examples)),
            report_every=self.report_every,
            capacity=capacity,
            carry=carry,
            window=window.emptied(capacity),
            samples=samples.emptied(capacity),
            unreported=jnp.bool_(False),
            progress=jnp.int32(IDLE),
            replica=jnp.int32(0),
        )

    def _select(self, signals: Signals) -> list[Member]:
        chosen = [callback for callback in self.callbacks if not isinstance(callback, Preset)]
        for callback in chosen:
            if missing := [path for path in callback.needs if not signals.has(path)]:
                raise InputError(f"{type(callback).__name__} needs {', '.join(missing)}, which is missing.")
        chosen += [part for preset in self._presets for part in preset.select(signals)]
        return [member for member in self.members.values() if any(member.callback is one for one in chosen)]

    def _add_signals(self, state: MonitorState, given: dict[str, Tree], step: Counter | None) -> MonitorState:
        carry, clock = state.carry, state.carry.clock
        if step and "rollout" not in state.signals:
            carry = carry.replace(clock=choose(step.low != clock.steps.low, clock.after_update(0), clock))
        axes = bound_axes(self.replica_axes)
        carry, places = by_place(carry, given, state.signals, step, axes, self._skips_dummy_steps)
        own, window, samples = _measure(
            [self.members[name] for name in state.window.callbacks], carry.callbacks, places
        )
        return state.replace(
            carry=carry.replace(callbacks=own),
            window=state.window.merge(window),
            samples=state.samples.merge(samples),
            unreported=state.unreported | True,
            progress=jnp.maximum(state.progress, STEPPED if step else OBSERVED),
            replica=replica_index(axes) if axes else state.replica,
        )

    def _take_report(self, state: MonitorState, force: bool) -> tuple[MonitorState, Packet]:
        index, clock, is_update = state.carry.drains, state.carry.clock, state.progress != IDLE
        if "rollout" not in state.signals:
            clock = choose(state.progress == OBSERVED, clock.after_update(1), clock)
        # An extra report at the end of a chunk must not shift those of the next chunk.
        carry = state.carry.replace(drains=index + (is_update if force else 1), clock=clock)
        state = state.replace(carry=carry, progress=jnp.full_like(state.progress, IDLE))
        if force or state.report_every in (1, "auto"):
            packet = Packet.open(state, index, state.unreported if force else True)
            return state.emptied(), packet if state.report_every == "auto" and not force else packet.sealed()

        due = (index + 1) % state.report_every == 0
        packet = Packet.open(state, index, due).replace(samples=None)

        def report() -> tuple[Window, Packet]:
            return choose(due, state.emptied().window, state.window), packet.sealed()

        def go_on() -> tuple[Window, Packet]:
            shapes = jax.eval_shape(packet.sealed)
            words = jnp.pad(packet.words, (0, shapes.words.size - packet.words.size))
            return state.window, shapes.replace(words=words)

        window, sealed = lax.cond(for_any_seed(due), report, go_on)
        state = state.replace(window=window, unreported=state.unreported & ~due)
        return state, sealed.replace(samples=state.samples)


def _measure(
    members: list[Member], carries: Mapping[str, Tree], places: Mapping[str, Signals]
) -> tuple[dict[str, Tree], Window, Window]:
    """Give the callbacks' new carries, a window of these signals alone, and their raw samples."""
    carries = dict(carries)
    columns: list[Columns] = []
    reducers: dict[Key, Reducer] = {}
    for place, signals in places.items():
        for member in members:
            wanted = [path for path in member.callback.needs if path.split(".")[0] == place]
            if place in member.places and all(map(signals.has, wanted)):
                carry, arrays, own = member.observe(carries.get(member.name), signals)
                if carry is not None:
                    carries[member.name] = carry
                columns += arrays
                reducers.update({(member.name, key): reducer for key, reducer in own.items()})
    if columns:
        reducers[ARRAYS] = Statistics.of(columns)
    samples = {key: reducers.pop(key) for key, each in [*reducers.items()] if isinstance(each, Samples)}
    return carries, Window(tuple(member.name for member in members), reducers), Window((), samples)


def _strongly_typed(leaf: Tree) -> jax.Array:
    """Fix a leaf's dtype. A Python number would change its type, and so compile the loop twice."""
    return jnp.asarray(leaf, jnp.result_type(leaf))


def _absorb(record: Record, part: Record, owner: str) -> None:
    for entries, new in zip(record.entries(), part.entries(), strict=True):
        for key in entries.keys() & new.keys():
            _warn_of_clash(key, owner)
            new[f"{owner}/{key}"] = new.pop(key)
        entries.update(new)
    record.alarms += part.alarms
    record.checks += part.checks
    record.stages += part.stages


@cache
def _warn_of_clash(key: str, owner: str) -> None:
    logging.getLogger("rollscope").warning("Two callbacks log %r, so one is now %r.", key, f"{owner}/{key}")
