"""From the arguments of `observe` to the signals that callbacks see."""

import difflib
from collections import OrderedDict
from collections.abc import Collection, Mapping

from flax import nnx

from rollscope.core.callback import PLACES, Signals
from rollscope.core.errors import InputError, warn_user
from rollscope.core.signals import Minibatch, Rollout
from rollscope.core.signals.activations import Activations
from rollscope.core.signals.devices import Axes, gathered
from rollscope.core.signals.minibatch import is_taken
from rollscope.core.signals.parameters import GradientLog, Gradients, named_parameters
from rollscope.core.signals.rollout import time_and_envs, without_dummy_steps
from rollscope.core.traced.state import Carry
from rollscope.reducers.counter import Counter
from rollscope.reducers.tree import Tree, as_pytree, named_leaves

_ARGUMENTS = ("rollout", "minibatch", "params", "optimizer", "activations")


def check_names(given: Collection[str], read: Collection[str]) -> None:
    """Refuse a misspelt signal, and warn of one that no callback reads."""
    for name in sorted({*given} - {*_ARGUMENTS, *read}):
        if near := difflib.get_close_matches(name.lower(), {*_ARGUMENTS, *read} - {*given}, 1, 0.75):
            raise InputError(f"There is no signal called {name!r}. Did you mean {near[0]!r}?")
        warn_user(
            f"No callback reads the signal {name!r}. rollscope's own are {', '.join(_ARGUMENTS)}. Under "
            "monitored_scan, return your loop's own outputs as a third result, and they come back stacked."
        )


def traceable(signals: Mapping[str, Tree]) -> dict[str, Tree]:
    """Turn the signals into plain pytrees of arrays, which can cross `jit`."""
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


def by_place(
    carry: Carry,
    given: Mapping[str, Tree],
    known: Collection[str],
    step: Counter | None,
    axes: Axes,
    skip_dummy_steps: bool,
) -> tuple[Carry, dict[str, Signals]]:
    """Move the clock on, and give what callbacks see at each place, in the order of data flow.

    Args:
        known: The names of all the loop's signals, of which `given` may be only some.
    """
    given = {place: gathered(place, each, axes) for place, each in given.items()}
    if (log := given.pop("optimizer", None)) is not None:
        given["gradients"] = log.since(carry.gradient_steps)
        carry = carry.replace(gradient_steps=log.count)
    elif (minibatch := given.get("minibatch")) and minibatch.grads is not None and "gradients" not in known:
        gradients, taken = Gradients.of_step(minibatch.grads, minibatch.updates), is_taken(minibatch)
        given["gradients"] = gradients and gradients.replace(fresh=None if taken is None else taken[None])

    clock = carry.clock
    if rollout := given.get("rollout"):
        length, envs = time_and_envs(rollout)
        clock = clock.after_rollout(length * envs)
        if skip_dummy_steps:
            given["rollout"], resetting = without_dummy_steps(rollout, carry.resetting)
            carry = carry.replace(resetting=resetting)
    if step:
        clock = clock.replace(steps=step)
    places = {}
    for place in dict.fromkeys([*PLACES, *given]):
        if (signal := given.get(place)) is not None:
            clock = clock.after_minibatch() if place == "minibatch" else clock
            places[place] = Signals(clock, {place: signal})
    return carry.replace(clock=clock), places
