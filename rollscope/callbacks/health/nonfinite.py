"""Where the first NaN or infinity came from."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.check import Check, Finding
from rollscope.core.callback import PLACES, Signals
from rollscope.core.records import Alarm
from rollscope.core.signals import time_and_envs
from rollscope.reducers.counter import Counter
from rollscope.reducers.kernels import reduce_together
from rollscope.reducers.stacking import norms_of
from rollscope.reducers.tree import mask_for, named_arrays
from rollscope.reducers.units import idle_shares

_NETWORK_OUTPUTS = ("value", "action", "log_prob")
_STEP_FIELDS = ("obs", *_NETWORK_OUTPUTS, "reward")
_DERIVED_FIELDS = ("advantage", "value_target")  # computed backwards in time, after the whole rollout
_MINIBATCH_FIELDS = ("value_target", "value", "log_ratio", "entropy", "losses")

_ADVICE = {
    "env": "The env produced it: look at that env's state and at the action before.",
    "network": "The network produced it from finite observations: look for a log, root or division in it.",
    "derived": "Rewards and values were finite: look at the bootstrap value and the final observation.",
    "activations": "That layer produced it: look for a log, root or division after it.",
    "minibatch": "The rollout was finite: look for a log of zero, an overflowing ratio or a zero deviation.",
    "grad": "The loss was finite, so the backward pass produced it: look for a root or norm of zero.",
    "update": "The gradients were finite, so the optimiser produced it: look at its epsilon and schedule.",
    "params": "Look at the optimiser and at how the parameters were set.",
}

Flags = tuple[tuple[str, ...], dict[str, Any]]


class NonFinite(Check):
    """Looks at every place, and blames the earliest in the order in which data flows.

    The carry holds the updates at which the present streak of faults began and was last seen.
    """

    alarm, uses = "nonfinite", PLACES

    def init(self, signals: Signals) -> dict[str, int]:
        long_ago = -self.config.patience - 1
        return {"began": long_ago, "seen": long_ago}

    def observe(self, carry: dict[str, Any], signals: Signals) -> tuple[dict[str, Any], dict[str, Any]]:
        (place,) = signals.given
        names, details = _FINDERS[place](signals.given[place])
        if not names:
            return carry, {}
        bad, update = details["flags"].any(), signals.clock.update
        began = jnp.where(bad & (update - carry["seen"] > self.config.patience), update, carry["began"])
        details = {**details, "update": update, "steps": signals.clock.steps}
        if place in ("minibatch", "gradients"):
            details["minibatch"] = signals.clock.minibatch - details.pop("minibatches_after", 0)
        carry = {"began": began, "seen": jnp.where(bad, update, carry["seen"])}
        return carry, {f"_{place}": Finding(details, bad & (began == update), names)}

    def summarize(self, window: Mapping[str, Any]) -> dict[str, Any]:
        findings = {place: window[f"_{place}"] for place in PLACES if window.get(f"_{place}")}
        if not findings:
            return {}
        place = min(findings, key=lambda place: _moment(place, findings[place]))
        found, step = findings[place], findings[place]["steps"].exact()
        names = _flagged(found)
        where, cause = names[0], place
        if place == "rollout":
            step -= found["steps_after"].exact()
            field = where.split("/")[0]
            cause = (
                "network" if field in _NETWORK_OUTPUTS else "derived" if field in _DERIVED_FIELDS else "env"
            )
            where += f" of env {found['env']}"
            if cause == "network" and "activations" in findings:
                where += f", starting at the layer {_flagged(findings['activations'])[0]}"
        elif place == "gradients":
            cause = where.split()[0]
            where = f"the {'gradient' if cause == 'grad' else cause} of " + _listed(
                [name.removeprefix(f"{cause} ") for name in names if name.startswith(cause)]
            )
        elif place == "params":
            where = f"the parameters {_listed(names)}"
        message = f"At step {step:,}, the first non-finite value appeared in {where}. {_ADVICE[cause]}"
        return {"_alarm": Alarm(self.alarm, message)}


def _moment(place: str, found: Mapping[str, Any]) -> tuple[int, float]:
    """One minibatch's gradients come before the next one's losses. Ties go by the order of `PLACES`."""
    return int(found["update"]), float(found.get("minibatch", math.inf if place == "params" else -math.inf))


def _flagged(found: Mapping[str, Any]) -> list[str]:
    return [name for name, flag in zip(found["names"], found["flags"], strict=True) if flag]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _faults(signal: Any, fields: tuple[str, ...]) -> dict[str, jax.Array]:
    """Where each floating leaf of these fields is valid and not finite."""
    faults = {}
    for field in fields:
        for name, leaf in named_arrays(getattr(signal, field), field).items():
            if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size:
                masked = signal.valid is not None and leaf.ndim and field != "losses"
                faults[name] = ~jnp.isfinite(leaf) & (mask_for(name, leaf, signal.valid) if masked else True)
    return faults


def _in_rollout(rollout: Any) -> Flags:
    length, envs = time_and_envs(rollout)
    faults = _faults(rollout, _STEP_FIELDS + _DERIVED_FIELDS)
    faults = {name: fault for name, fault in faults.items() if fault.shape[:2] == (length, envs)}
    if not faults:
        return (), {}
    # Rank each fault by (time, field), with derived fields after all steps and read from the end.
    time = jnp.arange(length, dtype=float)[:, None]
    ranks = jnp.full((length, envs), jnp.inf)
    for index, (name, fault) in enumerate(faults.items()):
        order = 2 * length - 1 - time if name.split("/")[0] in _DERIVED_FIELDS else time
        faulty = fault.reshape(length, envs, -1).any(axis=2)
        ranks = jnp.minimum(ranks, jnp.where(faulty, order * len(faults) + index, jnp.inf))
    ranks = ranks.min(axis=0)
    moment, field = jnp.divmod(jnp.minimum(ranks.min(), 2**30).astype(jnp.int32), len(faults))
    moment = jnp.where(moment < length, moment, 2 * length - 1 - moment)
    return tuple(faults), {
        "flags": (jnp.arange(len(faults)) == field) & jnp.isfinite(ranks.min()),
        "env": ranks.argmin(),
        "steps_after": Counter.of((length - 1 - moment) * envs),
    }


def _any_of(faults: Mapping[str, jax.Array]) -> Flags:
    """Faults of one size share a kernel, where `any` would take several for each."""
    flags: dict[str, jax.Array] = {}
    for size in dict.fromkeys(fault.size for fault in faults.values()):
        alike = {
            name: fault.ravel().astype(jnp.int32) for name, fault in faults.items() if fault.size == size
        }
        flags.update(zip(alike, reduce_together(["max"] * len(alike), list(alike.values())), strict=True))
    return tuple(faults), {"flags": jnp.array([flags[name] for name in faults]) > 0}


def _in_gradients(gradients: Any) -> Flags:
    kinds = {"grad": gradients.grad, "update": gradients.update}
    kinds = {kind: ~jnp.isfinite(norms) for kind, norms in kinds.items() if norms is not None}
    faults = jnp.concatenate(list(kinds.values()))
    if gradients.fresh is not None:
        faults &= gradients.fresh
    names = tuple(f"{kind} {name}" for kind in kinds for name in gradients.names)
    step = faults.any(axis=0).argmax()
    return names, {"flags": faults[:, step], "minibatches_after": faults.shape[1] - 1 - step}


def _in_activations(activations: Any) -> Flags:
    hidden = activations.hidden
    return tuple(hidden), {"flags": jnp.isnan(idle_shares(list(hidden.values()))[0])} if hidden else {}


def _in_params(params: Mapping[str, jax.Array]) -> Flags:
    return tuple(params), {"flags": ~jnp.isfinite(norms_of(list(params.values())))} if params else {}


_FINDERS = {
    "rollout": _in_rollout,
    "activations": _in_activations,
    "minibatch": lambda minibatch: _any_of(_faults(minibatch, _MINIBATCH_FIELDS)),
    "gradients": _in_gradients,
    "params": _in_params,
}
