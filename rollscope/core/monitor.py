"""Runs the traced half of callbacks inside a loop, and turns their packets into records."""

import logging
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from rollscope.core.activations import Activations
from rollscope.core.callback import PLACES, Callback, Preset, Signals
from rollscope.core.clock import Clock
from rollscope.core.devices import gathered
from rollscope.core.errors import InputError
from rollscope.core.members import Member, check_distinct, members_of
from rollscope.core.packet import Packet
from rollscope.core.parameters import GradientLog, Gradients, named_parameters
from rollscope.core.records import Record
from rollscope.core.signals import Minibatch, Rollout, agent_flags, time_and_envs, without_dummy_steps
from rollscope.core.state import Carry, MonitorState, ReducerKey
from rollscope.reducers.reducer import Reducer, choose
from rollscope.reducers.stats import Series
from rollscope.reducers.tree import as_pytree, named_leaves
from rollscope.reducers.window import Column, Window


class Monitor:
    """Statistics for any JAX loop. `init`, `observe` and `drain` are pure; `decode` runs on the host.

    >>> from rollscope import MetricsCallback
    >>> monitor = Monitor([MetricsCallback("episodes")])
    >>> rollout = Rollout(reward=jnp.ones((3, 1)), terminated=jnp.array([[False], [True], [False]]))
    >>> state = monitor.observe(monitor.init(rollout=rollout), rollout=rollout)
    >>> state, packet = monitor.drain(state)
    >>> monitor.decode(packet)[0].scalars["episode/return/mean"]
    2.0

    Args:
        autoreset: `"next_step"` when the step after an episode's end is a dummy, as in Gymnasium's
            vector envs. It is then masked for you.
        axis_name: The `shard_map` axis over which envs are split. Statistics cover all its devices, and
            the state and packets are replicated. Arrays that are sharded under plain `jit` need nothing.
    """

    def __init__(
        self,
        callbacks: Iterable[Callback],
        *,
        autoreset: Literal["same_step", "next_step"] = "same_step",
        axis_name: str | None = None,
    ) -> None:
        if autoreset not in ("same_step", "next_step"):
            raise InputError(f"`autoreset` must be 'same_step' or 'next_step', not {autoreset!r}.")
        self.callbacks = tuple(callbacks)
        self.members = members_of(self.callbacks)
        self._presets = [callback for callback in self.callbacks if isinstance(callback, Preset)]
        intervals = {preset.report_every for preset in self._presets} - {1}
        if len(intervals) > 1:
            raise InputError(f"Callbacks report together, but `report_every` is {sorted(intervals)}.")
        self.report_every = max(intervals, default=1)
        self._autoreset, self.axis_name = autoreset, axis_name
        self._observe = jax.jit(self._observed)
        self._drain = jax.jit(self._drained, static_argnames="force")

    def init(self, *, step: int = 0, **examples: Any) -> MonitorState:
        """The first state. Give an example of every signal that `observe` will get.

        Only shapes and dtypes are read, so `jax.ShapeDtypeStruct` will do.

        Args:
            step: Env steps that were taken before.
        """
        examples = _traceable(examples)

        def blank(leaf: Any) -> jax.Array:
            return jnp.zeros(getattr(leaf, "shape", ()), jnp.result_type(leaf))

        return jax.jit(lambda: self._initial(jax.tree.map(blank, examples), step))()

    def observe(self, state: MonitorState, **signals: Any) -> MonitorState:
        """Add any of the signals that `init` saw to the window. A rollout also counts env steps.

        Args:
            **signals: `rollout` (a `Rollout`), `minibatch` (a `Minibatch`), `params` (an nnx module, or any
                pytree), `activations` (from `capture_activations`), `optimizer` (the state of a watched
                optimiser), or a signal that your own callback needs.
        """
        signals = _traceable(signals)
        if unknown := sorted(signals.keys() - set(state.signals)):
            raise InputError(f"`observe` got {', '.join(unknown)}, of which `init` had no example.")
        return self._observe(state, signals)

    def drain(self, state: MonitorState, *, force: bool = False) -> tuple[MonitorState, Packet]:
        """Empty the window into a packet, whose size does not grow with envs or steps.

        With `report_every=n`, only every n-th call does so, and the other packets decode to no record.

        Args:
            force: Report whatever is unreported now, as after a loop's last update.
        """
        return self._drain(state, force=force)

    def decode(self, packet: Packet, errors: list[Exception] | None = None) -> list[Record]:
        """One record for each report and seed, from a packet that may be stacked, vmapped or both.

        Args:
            errors: If given, a callback's exception is put here and the other callbacks' values are kept.
        """
        records = []
        for run, num_runs, report in packet.unpack():
            record = Record(report.steps.exact(), run=run, num_runs=num_runs)
            for name, window in report.windows().items():
                try:
                    _absorb(record, self.members[name].summarize(window), name)
                except Exception as error:
                    if errors is None:
                        raise
                    errors.append(error)
            records.append(record)
        return records

    def _initial(self, examples: dict[str, Any], step: int) -> MonitorState:
        carry = Carry(Clock.start(step), {}, jnp.uint32(0), jnp.uint32(0), None)
        _, places = self._prepared(carry, examples)
        everything = Signals(carry.clock, {place: signals.given[place] for place, signals in places.items()})
        members = self._select(everything)
        own = {}
        for member in members:
            with member.blamed():
                own[member.name] = jax.tree.map(_strongly_typed, member.callback.init(everything))
        carry = carry.replace(callbacks=own)
        if self._autoreset == "next_step" and everything.rollout:
            carry = carry.replace(resetting=jnp.zeros_like(agent_flags(everything.rollout)[0][0]))

        _, columns, reducers = _measured(members, own, places)
        series = [one for place in columns.values() for one in place]
        keys = [(one.owner, key) for one in series for key in one.keys()] + list(reducers)  # noqa: SIM118
        check_distinct((self.members[owner], key) for owner, key in keys)
        return MonitorState(
            callbacks=tuple(member.name for member in members),
            signals=tuple(sorted(examples)),
            carry=carry,
            windows={place: Window.empty(found) for place, found in columns.items()},
            reducers=jax.tree.map(lambda leaf: jnp.zeros_like(_strongly_typed(leaf)), reducers),
            unreported=jnp.bool_(False),
        )

    def _select(self, signals: Signals) -> list[Member]:
        chosen = [callback for callback in self.callbacks if not isinstance(callback, Preset)]
        for callback in chosen:
            if missing := [path for path in callback.needs if not signals.has(path)]:
                raise InputError(f"{type(callback).__name__} needs {', '.join(missing)}, which is missing.")
        chosen += [part for preset in self._presets for part in preset.select(signals)]
        return [member for member in self.members.values() if any(member.callback is one for one in chosen)]

    def _prepared(self, carry: Carry, given: dict[str, Any]) -> tuple[Carry, dict[str, Signals]]:
        """What the callbacks see at each place, in the order in which data flows."""
        if self.axis_name:
            given = {place: gathered(place, signal, self.axis_name) for place, signal in given.items()}
        given = dict(given)
        if (log := given.pop("optimizer", None)) is not None:
            given["gradients"] = log.since(carry.gradient_steps)
            carry = carry.replace(gradient_steps=log.count)
        elif (minibatch := given.get("minibatch")) and minibatch.grads is not None:
            given["gradients"] = Gradients.of_step(minibatch.grads, minibatch.updates)

        places, clock = {}, carry.clock
        for place in dict.fromkeys([*PLACES, *given]):
            if (signal := given.get(place)) is None:
                continue
            if place == "rollout":
                length, envs = time_and_envs(signal)
                clock = clock.after_rollout(length * envs)
                if self._autoreset == "next_step":
                    signal, resetting = without_dummy_steps(signal, carry.resetting)
                    carry = carry.replace(resetting=resetting)
            elif place == "minibatch":
                clock = clock.after_minibatch()
            places[place] = Signals(clock, {place: signal})
        return carry.replace(clock=clock), places

    def _observed(self, state: MonitorState, given: dict[str, Any]) -> MonitorState:
        carry, places = self._prepared(state.carry, given)
        members = [self.members[name] for name in state.callbacks]
        own, columns, reducers = _measured(members, carry.callbacks, places)
        strays = [one.name for place in columns.keys() - state.windows.keys() for one in columns[place]]
        if strays := strays + [name for _, name in reducers.keys() - state.reducers.keys()]:
            raise InputError(f"{', '.join(strays)}: not among the examples that were given to `init`.")
        return state.replace(
            carry=carry.replace(callbacks=own),
            windows=state.windows | {place: state.windows[place].add(new) for place, new in columns.items()},
            reducers=state.reducers | {key: state.reducers[key].merge(new) for key, new in reducers.items()},
            unreported=jnp.ones_like(state.unreported),
        )

    def _drained(self, state: MonitorState, force: bool) -> tuple[MonitorState, Packet]:
        index = state.carry.drains
        state = state.replace(carry=state.carry.replace(drains=index + 1))
        if force or self.report_every == 1:
            return state.emptied(), Packet.of(state.report(), index, state.unreported if force else True)
        due = (index + 1) % self.report_every == 0
        report = jax.jit(MonitorState.report)  # traced once for both branches
        blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), report.eval_shape(state))
        packet = Packet.of(lax.cond(due, report, lambda _: blank, state), index, due)
        return choose(due, state.emptied(), state), packet


def _traceable(signals: Mapping[str, Any]) -> dict[str, Any]:
    """The signals as plain pytrees of arrays, which can cross `jit`."""
    signals = {place: signal for place, signal in signals.items() if signal is not None}
    for place, kind in (("rollout", Rollout), ("minibatch", Minibatch)):
        if place in signals and not isinstance(signals[place], kind):
            raise InputError(f"`{place}` must be a {kind.__name__}, not {type(signals[place]).__name__}.")
    if "params" in signals:
        signals["params"] = named_parameters(signals["params"])
    if "activations" in signals and not isinstance(signals["activations"], Activations):
        hidden = OrderedDict(named_leaves(signals["activations"]))
        signals["activations"] = Activations(hidden, last=tuple(hidden))
    if (optimizer := signals.get("optimizer")) is not None:
        is_nnx = isinstance(optimizer, nnx.Optimizer)
        signals["optimizer"] = GradientLog.inside(optimizer.opt_state if is_nnx else optimizer)
    return {place: as_pytree(signal, place) for place, signal in signals.items()}


def _measured(
    members: list[Member], carries: dict[str, Any], places: dict[str, Signals]
) -> tuple[dict[str, Any], dict[str, dict[Series, Column]], dict[ReducerKey, Reducer]]:
    carries = dict(carries)
    columns: dict[str, dict[Series, Column]] = {}
    reducers: dict[ReducerKey, Reducer] = {}
    for place, signals in places.items():
        for member in members:
            wanted = [path for path in member.callback.needs if path.split(".")[0] == place]
            if place in member.places and all(map(signals.has, wanted)):
                carries[member.name], arrays, own = member.observe(carries[member.name], signals)
                if arrays:
                    columns.setdefault(place, {}).update(arrays)
                reducers.update({(member.name, key): reducer for key, reducer in own.items()})
    return carries, columns, reducers


def _strongly_typed(leaf: Any) -> jax.Array:
    """A Python number would change its type in the first step, and so compile the loop twice."""
    return jnp.asarray(leaf, jnp.result_type(leaf))


def _absorb(record: Record, part: Record, owner: str) -> None:
    for entries, new in zip(record.entries(), part.entries(), strict=True):
        for key in entries.keys() & new.keys():
            _warn_of_clash(key, owner)
            new[f"{owner}/{key}"] = new.pop(key)
        entries.update(new)
    record.alarms += part.alarms


@cache
def _warn_of_clash(key: str, owner: str) -> None:
    logging.getLogger("rollscope").warning("Two callbacks log %r, so one is now %r.", key, f"{owner}/{key}")
