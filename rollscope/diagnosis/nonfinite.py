"""Says where the first NaN or infinity came from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Fault = Mapping[str, Any]
"""A report's first fault in one signal: its `update`, `minibatch` and `step`, and where it was."""

_NETWORK_OUTPUTS = ("value", "action", "log_prob")
STEP_FIELDS = ("obs", *_NETWORK_OUTPUTS, "reward")
DERIVED_FIELDS = ("advantage", "value_target")  # computed backwards in time, after the whole rollout
MINIBATCH_FIELDS = ("value_target", "value", "log_ratio", "entropy", "losses")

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


def blame(faults: Mapping[str, Fault]) -> str:
    """Name the earliest of the faults. They come by signal, in the order in which data flows."""

    def moment(place: str) -> tuple[float, float]:
        fault = faults[place]
        if place in ("minibatch", "gradients"):  # one minibatch's gradients come before the next one's losses
            return fault["update"], fault["minibatch"] - 1 - fault.get("steps_since", 0)
        return fault["update"], math.inf if place == "params" else -math.inf

    cause = min(faults, key=moment)
    fault = faults[cause]
    step = fault["step_high"] << 32 | fault["step_low"]
    fields = (*STEP_FIELDS, *DERIVED_FIELDS, *MINIBATCH_FIELDS)
    if cause in ("rollout", "minibatch") and not _orders(fault, fields):
        return (
            f"At step {step:,}, a value was not finite in a field of the {cause} that was no float in `init`."
        )
    if cause == "rollout":
        length, envs = map(int, fault["shape"])
        orders = _orders(fault, STEP_FIELDS) or _orders(fault, DERIVED_FIELDS)
        name = min(orders, key=lambda name: orders[name] // envs)
        (time, env), field = divmod(orders[name], envs), name.split("/")[0]
        step -= (time if field in DERIVED_FIELDS else length - 1 - time) * envs
        cause = "derived" if field in DERIVED_FIELDS else "network" if field in _NETWORK_OUTPUTS else "env"
        where = f"{name} of env {env}"
        if cause == "network" and "activations" in faults:
            where += f", starting at the layer {_flagged(faults['activations'])[0]}"
    elif cause == "minibatch":
        where = next(iter(_orders(fault, MINIBATCH_FIELDS)))
    elif cause == "gradients":
        cause, arrays = ("grad", arrays) if (arrays := _flagged(fault)) else ("update", _flagged(fault, 1))
        where = f"the {'gradient' if cause == 'grad' else cause} of {_listed(arrays)}"
    else:
        where = f"the parameters {_listed(_flagged(fault))}" if cause == "params" else _flagged(fault)[0]
    return f"At step {step:,}, the first non-finite value appeared in {where}. {_ADVICE[cause]}"


def _orders(fault: Fault, fields: Sequence[str]) -> dict[str, int]:
    """Give the position of the first fault in each array of these fields that has one."""
    own = {name: order for name, order in fault.items() if name.split("/")[0] in fields}
    return {name: int(order) for name, order in own.items() if not math.isnan(order)}


def _flagged(fault: Fault, skipped_lists: int = 0) -> list[str]:
    flags = fault["arrays"][skipped_lists * len(fault["names"]) :]
    return [name for name, flag in zip(fault["names"], flags, strict=False) if flag]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
