"""Where the first NaN or infinity came from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.callbacks.health.check import Check, Finding, Memory, Reading
from rollscope.core.callback import Signals
from rollscope.core.signals.minibatch import Minibatch, is_taken
from rollscope.core.signals.rollout import Rollout, mask_of, time_and_envs
from rollscope.diagnosis.config import HealthConfig
from rollscope.reducers.columns import grouped
from rollscope.reducers.kernels import placed, reduce_together
from rollscope.reducers.norms import norms_of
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

_NOWHERE = np.int32(2**31 - 1)


def _read(signals: Signals, config: HealthConfig, memory: Memory) -> Reading | None:
    """The evidence says when it was, and then what the place's own reader found."""
    (place,), clock = signals.given, signals.clock
    if not (reading := _READERS[place](signals)):
        return None
    steps = (clock.steps.high, clock.steps.low >> 16, clock.steps.low & 0xFFFF)  # each exact as a float
    return reading._replace(evidence=(clock.update, clock.minibatch, *steps, *reading.evidence))


def _in_rollout(signals: Signals) -> Reading | None:
    """Each field's first fault in time. Derived fields are read from the end, as they are computed."""
    length, envs = time_and_envs(signals.rollout)
    faults, orders = _faults(signals.rollout, _STEP_FIELDS + _DERIVED_FIELDS), {}
    for name, fault in _without_masks(faults, signals.rollout).items():
        if fault.shape[:2] == (length, envs):
            time, env = (jax.lax.broadcasted_iota(jnp.int32, fault.shape, axis) for axis in (0, 1))
            time = length - 1 - time if _is_derived(name) else time
            orders[name] = jnp.where(fault, time * envs + env, _NOWHERE)
    if not orders:
        return None
    first = _least_of_each(list(orders.values()))
    found = first < _NOWHERE
    return Reading(found.any(), (found, *jnp.divmod(first, envs), length, envs), tuple(orders))


def _without_masks(faults: dict[str, jax.Array], rollout: Rollout) -> dict[str, jax.Array]:
    """-inf in an observation is an action mask, unless the network's outputs at that step are broken too."""
    shape = time_and_envs(rollout)
    broken = jnp.zeros(shape, bool)
    for name, fault in faults.items():
        if name.split("/")[0] in ("value", "log_prob") and fault.shape[:2] == shape:
            broken |= fault.reshape(*shape, -1).any(axis=-1)
    return faults | {
        name: faults[name] & ((obs != -jnp.inf) | mask_for(name, obs.shape, broken))
        for name, obs in named_arrays(rollout.obs, "obs").items()
        if name in faults and obs.shape[:2] == shape
    }


def _in_minibatch(signals: Signals) -> Reading | None:
    if not (faults := _faults(signals.minibatch, _MINIBATCH_FIELDS)):
        return None
    found = _least_of_each([jnp.where(fault, np.int32(0), _NOWHERE) for fault in faults.values()]) == 0
    if (taken := is_taken(signals.minibatch)) is not None:
        found &= taken
    return Reading(found.any(), (found,), tuple(faults))


def _in_gradients(signals: Signals) -> Reading:
    gradients = signals.gradients
    kinds = {"grad": gradients.grad, "update": gradients.update}
    faults = ~jnp.isfinite(jnp.concatenate([norms for norms in kinds.values() if norms is not None]))
    if gradients.fresh is not None:
        faults &= gradients.fresh
    names = tuple(f"{kind} {name}" for kind in kinds if kinds[kind] is not None for name in gradients.names)
    step = faults.any(axis=0).argmax() if faults.shape[1] > 1 else 0
    return Reading(faults.any(), (faults[:, step], faults.shape[1] - 1 - step), names)


def _in_arrays(
    arrays: Mapping[str, jax.Array], reduce: Callable[[list[jax.Array]], jax.Array]
) -> Reading | None:
    """Through a reduction that other flags take too, so that the compiler makes them one."""
    if not arrays:
        return None
    found = ~jnp.isfinite(reduce(list(arrays.values())))
    return Reading(found.any(), (found,), tuple(arrays))


_READERS: dict[str, Callable[[Signals], Reading | None]] = {
    "rollout": _in_rollout,
    "activations": lambda signals: _in_arrays(
        signals.activations.hidden, lambda layers: idle_shares(layers)[0]
    ),
    "minibatch": _in_minibatch,
    "gradients": _in_gradients,
    "params": lambda signals: _in_arrays(signals.params, norms_of),
}


def _faults(signal: Rollout | Minibatch, fields: tuple[str, ...]) -> dict[str, jax.Array]:
    """Where each floating leaf of these fields is valid and not finite."""
    faults = {}
    for field in fields:
        for name, leaf in named_arrays(getattr(signal, field), field).items():
            if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size:
                faults[name] = ~jnp.isfinite(leaf)
                if signal.valid is not None and leaf.ndim and field != "losses":
                    valid = mask_of(signal, field, leaf) if isinstance(signal, Rollout) else signal.valid
                    faults[name] &= mask_for(name, leaf.shape, valid)
    return faults


def _least_of_each(arrays: Sequence[jax.Array]) -> jax.Array:
    """Arrays of one size share a kernel, where `min` would take several for each."""
    least: dict[int, jax.Array] = {}
    for alike in grouped(range(len(arrays)), lambda index: arrays[index].size):
        found = reduce_together(["min"] * len(alike), [arrays[index].ravel() for index in alike])
        least.update(zip(alike, found, strict=True))
    return placed(least, len(arrays), jnp.int32)


def _is_derived(name: str) -> bool:
    return name.split("/")[0] in _DERIVED_FIELDS


@dataclass(frozen=True)
class _Fault:
    """A finding's evidence by name. `details` are what the place's reader gave after its flags."""

    place: str
    moment: tuple[float, float]
    step: int
    flagged: dict[int, str]
    details: list[float]

    @classmethod
    def of(cls, finding: Finding) -> Self:
        update, minibatch, high, middle, low, *rest = finding.evidence
        flagged = {index: name for index, name in enumerate(finding.names) if rest[index]}
        details = rest[len(finding.names) :]
        # One minibatch's gradients come before the next one's losses. Ties go by the order of the places.
        within = {"minibatch": minibatch, "params": math.inf}.get(finding.place, -math.inf)
        within = minibatch - details[0] if finding.place == "gradients" else within
        return cls(
            finding.place, (update, within), int(high) << 32 | int(middle) << 16 | int(low), flagged, details
        )


def _explain(findings: Sequence[Finding], config: HealthConfig) -> str:
    """Blames the earliest place in the order in which data flows."""
    faults = {finding.place: _Fault.of(finding) for finding in findings}
    fault = min(faults.values(), key=lambda each: each.moment)
    step, names = fault.step, list(fault.flagged.values())
    where, cause = names[0], fault.place
    if fault.place == "rollout":
        count = len(findings[0].names)
        times, env_of, (length, envs, *_) = (
            fault.details[:count],
            fault.details[count:],
            fault.details[2 * count :],
        )
        index, name = min(fault.flagged.items(), key=lambda item: (_is_derived(item[1]), times[item[0]]))
        step -= int(times[index] if _is_derived(name) else length - 1 - times[index]) * int(envs)
        cause = (
            "derived" if _is_derived(name) else "network" if name.split("/")[0] in _NETWORK_OUTPUTS else "env"
        )
        where = f"{name} of env {env_of[index]:.0f}"
        if cause == "network" and "activations" in faults:
            where += f", starting at the layer {next(iter(faults['activations'].flagged.values()))}"
    elif fault.place == "gradients":
        cause = where.split()[0]
        arrays = [name.removeprefix(f"{cause} ") for name in names if name.startswith(cause)]
        where = f"the {'gradient' if cause == 'grad' else cause} of {_listed(arrays)}"
    elif fault.place == "params":
        where = f"the parameters {_listed(names)}"
    return f"At step {step:,}, the first non-finite value appeared in {where}. {_ADVICE[cause]}"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


NONFINITE = Check("nonfinite", (), _read, _explain)
