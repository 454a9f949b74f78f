"""Checks that the optimiser makes updates, and that they reach the parameters."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.audits.products import sums_of
from rollscope.callbacks.health.check import Check, Finding, Memory, Reading, reading_of, saying
from rollscope.core.callback import Signals
from rollscope.core.signals.parameters import named_parameters
from rollscope.diagnosis.config import HealthConfig
from rollscope.reducers.kernels import placed, stacked
from rollscope.reducers.norms import norms_of
from rollscope.reducers.tree import Tree, named_arrays

_PROBES = 6
_MISAPPLIED = (
    "are subtracted from the parameters, which so climb the loss. Optax's updates are to be added",
    "are not kept: each update starts from the same parameters. Carry the new ones into the next",
    "are lost but for the last minibatch's. Carry the new parameters from one minibatch to the next",
)


def first_memory(signals: Signals) -> Memory:
    """The probes are a few of the parameters.

    `steps` has the sum of their updates since they were seen, and the last of those. `probes` has their
    values, their change, their `steps`, and the sum before that.
    """
    return {
        "steps": jnp.zeros((2, _PROBES), float),
        "probes": jnp.zeros((5, _PROBES), float),
        "fingerprint": jnp.uint32(0),
        "lost_push": jnp.zeros((), float),
        "push": jnp.zeros((), float),
        "is_on_policy": jnp.bool_(signals.has("minibatch.log_ratio") or signals.has("rollout.log_prob")),
        "rate_is_given": jnp.bool_(signals.has("minibatch.learning_rate")),
    }


def _probes_in(tree: Tree) -> jax.Array:
    arrays = [array for array in named_parameters(tree).values() if array.size][-_PROBES:]
    return placed({index: array.ravel()[0].real for index, array in enumerate(arrays)}, _PROBES)


def note_steps(signals: Signals, memory: Memory) -> Memory:
    return {"steps": jnp.array([[1], [0]]) * memory["steps"] + _probes_in(signals.minibatch.updates)}


def _total_norms(signals: Signals) -> dict[str, jax.Array]:
    gradients = signals.gradients
    kinds = {"grad": gradients.grad} | ({} if gradients.update is None else {"update": gradients.update})
    fresh = True if gradients.fresh is None else gradients.fresh
    return sums_of(**{kind: jnp.where(fresh, norms, 0) for kind, norms in kinds.items()})


def note_push(signals: Signals, memory: Memory) -> Memory:
    """The size of the latest updates, or else of the gradients, which an off-policy loop may take in vain."""
    norms = _total_norms(signals)
    return {"push": norms.get("update", norms["grad"] * memory["is_on_policy"])}


def note_params(signals: Signals, memory: Memory) -> Memory:
    if not signals.params:
        return {}
    norms = norms_of(list(signals.params.values())).astype(jnp.float32)
    fingerprint, values, earlier = (
        norms.view(jnp.uint32).sum(dtype=jnp.uint32),
        _probes_in(signals.params),
        memory["probes"],
    )
    return {
        "fingerprint": fingerprint,
        "lost_push": jnp.where(fingerprint == memory["fingerprint"], memory["push"], 0),
        "push": jnp.zeros_like(memory["push"]),
        "probes": stacked([values, values - earlier[0], *memory["steps"], earlier[2]]),
        "steps": jnp.zeros_like(memory["steps"]),
    }


def _unchanged(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    return reading_of(memory["lost_push"] > 0, memory["lost_push"])


def _misapplied(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    _, change, total, last, total_before = memory["probes"]
    errors = abs(change - stacked([total, -total, total - total_before, last])).sum(axis=1)
    right = errors[0]
    fits = (100 * errors[1:] < right) & (change != 0).any()
    return Reading(fits.any(), (fits, abs(change).sum(), right))


def _explain_misapplied(findings: Sequence[Finding], config: HealthConfig) -> str:
    *fits, change, error = findings[0].evidence[: len(_MISAPPLIED) + 2]
    return (
        f"A few parameters changed by {change:.3g} in all, which is {error:.3g} away from the sum of their "
        f"updates. The updates {_MISAPPLIED[fits.index(1)]}."
    )


def _least_and_most_rate(signals: Signals) -> tuple[jax.Array, jax.Array]:
    rates = jnp.concatenate([rate.ravel() for rate in named_arrays(signals.minibatch.learning_rate).values()])
    return rates.min().astype(float), rates.max().astype(float)


def _negative_rate(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    rate = _least_and_most_rate(signals)[0]
    return reading_of(rate < -1e-9, rate)  # rounding may take a schedule's end just below zero


def _zero_rate(signals: Signals, config: HealthConfig, memory: Memory) -> Reading:
    least, most = _least_and_most_rate(signals)
    return reading_of((least == 0) & (most == 0), signals.clock.update + 1.0)


def _zero_updates(signals: Signals, config: HealthConfig, memory: Memory) -> Reading | None:
    if signals.gradients.update is None:
        return None
    norms = _total_norms(signals)
    return reading_of((norms["update"] == 0) & (norms["grad"] > 0) & ~memory["rate_is_given"], norms["grad"])


_SCHEDULES = "An optax schedule counts gradient steps, of which each update has epochs × minibatches."

PARAMS_UNCHANGED = Check(
    "params_not_updated",
    ("params", "gradients"),
    _unchanged,
    saying(
        "The parameters have not changed for several updates, although their gradients or updates have "
        "norms that add up to {value:.3g}. Keep what apply_updates returns, and carry it into the next "
        "update."
    ),
    wait=5,
)
UPDATES_MISAPPLIED = Check("params_not_updated", ("params",), _misapplied, _explain_misapplied, wait=2)
NEGATIVE_RATE = Check(
    "learning_rate",
    ("minibatch.learning_rate",),
    _negative_rate,
    saying(
        "The learning rate is negative ({value:.3g}), so each step climbs the loss. Look for a flipped sign, "
        f"or a schedule that has run past its end. {_SCHEDULES}"
    ),
)
ZERO_RATE = Check(
    "learning_rate",
    ("minibatch.learning_rate",),
    _zero_rate,
    saying(
        "At update {value:,.0f}, the learning rate has been zero for several updates and the run goes on, so "
        f"nothing is learnt. Its schedule is probably too short. {_SCHEDULES}"
    ),
    wait=5,
)
ZERO_UPDATES = Check(
    "learning_rate",
    ("gradients",),
    _zero_updates,
    saying(
        "The optimiser's updates have all been zero for {patience} updates, although the gradients have "
        f"norms that add up to {{value:.3g}}. The learning rate has probably reached zero early. {_SCHEDULES}"
    ),
    wait="patience",
)
