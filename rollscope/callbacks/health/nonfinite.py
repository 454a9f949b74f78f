"""Searches each signal for NaN and infinity, so that `diagnosis.nonfinite` can say where the first was."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import or_

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.callbacks.health.rows import Row
from rollscope.core.callback import Signals
from rollscope.core.signals.minibatch import Minibatch, is_taken
from rollscope.core.signals.rollout import Rollout, mask_of, time_and_envs
from rollscope.diagnosis.nonfinite import DERIVED_FIELDS, MINIBATCH_FIELDS, STEP_FIELDS
from rollscope.reducers.kernels import reduce_each
from rollscope.reducers.norms import norms_of
from rollscope.reducers.tree import mask_for, named_arrays
from rollscope.reducers.units import idle_shares

Search = tuple[jax.Array | bool, Row]
"""Whether there is a fault, and where."""

_NOWHERE = np.int32(2**31 - 1)


def _in_rollout(signals: Signals) -> Search:
    """Find each field's first fault in time. Derived fields are read from the end, as they are computed."""
    length, envs = time_and_envs(signals.rollout)
    faults, orders = _faults(signals.rollout, STEP_FIELDS + DERIVED_FIELDS), {}
    for name, fault in _without_masks(faults, signals.rollout).items():
        if fault.shape[:2] == (length, envs):
            time, env = (jax.lax.broadcasted_iota(jnp.int32, fault.shape, axis) for axis in (0, 1))
            time = length - 1 - time if name.split("/")[0] in DERIVED_FIELDS else time
            orders[name] = jnp.where(fault, time * envs + env, _NOWHERE)
    found, row = _first_of_each(orders)
    return found, row | {"shape": np.array([length, envs])}


def _without_masks(faults: dict[str, jax.Array], rollout: Rollout) -> dict[str, jax.Array]:
    """Take -inf in an observation for an action mask, unless the network's outputs are broken there too."""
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


def _in_minibatch(signals: Signals) -> Search:
    faults, taken = _faults(signals.minibatch, MINIBATCH_FIELDS), is_taken(signals.minibatch)
    found, row = _first_of_each(
        {name: jnp.where(each, np.int32(0), _NOWHERE) for name, each in faults.items()}
    )
    return found if taken is None else found & taken, row


def _in_gradients(signals: Signals) -> Search:
    gradients = signals.gradients
    faults = ~jnp.isfinite(
        jnp.concatenate([each for each in (gradients.grad, gradients.update) if each is not None])
    )
    if gradients.fresh is not None:
        faults &= gradients.fresh
    step = faults.any(axis=0).argmax() if faults.shape[1] > 1 else 0
    return faults.any(), {"arrays": faults[:, step], "steps_since": faults.shape[1] - 1 - step}


def _in_arrays(arrays: Mapping[str, jax.Array], summarise: Callable[[list[jax.Array]], jax.Array]) -> Search:
    """Search through a reduction that the row takes too, so that the compiler makes them one."""
    if not arrays:
        return False, {}
    faults = ~jnp.isfinite(summarise(list(arrays.values())))
    return faults.any(), {"arrays": faults}


def _faults(signal: Rollout | Minibatch, fields: tuple[str, ...]) -> dict[str, jax.Array]:
    """Mark where each floating leaf of these fields is valid and not finite."""
    faults = {}
    for field in fields:
        for name, leaf in named_arrays(getattr(signal, field), field).items():
            if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size:
                faults[name] = ~jnp.isfinite(leaf)
                if signal.valid is not None and leaf.ndim and field != "losses":
                    valid = mask_of(signal, field, leaf) if isinstance(signal, Rollout) else signal.valid
                    faults[name] &= mask_for(name, leaf.shape, valid)
    return faults


def _first_of_each(orders: Mapping[str, jax.Array]) -> Search:
    """Give each array's least order, or NaN if it has no fault."""
    firsts = dict(zip(orders, reduce_each("min", list(orders.values())), strict=True))
    found = reduce(or_, [first < _NOWHERE for first in firsts.values()], jnp.bool_(False))
    return found, {name: jnp.where(first < _NOWHERE, first, jnp.nan) for name, first in firsts.items()}


SEARCHES: dict[str, Callable[[Signals], Search]] = {
    "rollout": _in_rollout,
    "activations": lambda signals: _in_arrays(signals.activations.hidden, lambda each: idle_shares(each)[0]),
    "minibatch": _in_minibatch,
    "gradients": _in_gradients,
    "params": lambda signals: _in_arrays(signals.params, norms_of),
}
