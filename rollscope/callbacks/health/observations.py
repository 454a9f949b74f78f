"""The check that observations change."""

import jax.numpy as jnp

from rollscope.callbacks.health.audits.products import sums_of
from rollscope.callbacks.health.check import Check, Memory, Reading, reading_of, saying
from rollscope.core.callback import Signals
from rollscope.core.signals.rollout import agent_flags
from rollscope.diagnosis.config import HealthConfig
from rollscope.reducers.tree import named_arrays

_STEPS = 256
"""As many as are looked at, so that images cost little."""


def _frozen(signals: Signals, config: HealthConfig, memory: Memory) -> Reading | None:
    done, _, valid = agent_flags(signals.rollout)
    leaves = [leaf for leaf in named_arrays(signals.rollout.obs).values() if leaf.shape[:2] == done.shape[:2]]
    if not leaves or len(done) < 2:
        return None
    envs = max(1, _STEPS // len(done))
    going = (valid & ~done).any(axis=-1)[:_STEPS, :envs][:-1]
    changes = jnp.zeros_like(going)
    for leaf in leaves:
        few = leaf[:_STEPS, :envs]
        changes |= (few[1:] != few[:-1]).any(axis=tuple(range(2, leaf.ndim)))
    sums = sums_of(going=going, changes=changes)
    # A bandit has no step within an episode, and a policy that has learnt to stay put is no fault.
    return reading_of((sums["going"] >= 8) & (sums["changes"] == 0) & ~memory["improved"], sums["going"])


OBSERVATION_CONSTANT = Check(
    "observation_constant",
    ("rollout.obs",),
    _frozen,
    saying(
        "No dimension of the observation changed over {value:.0f} steps of a rollout, after several "
        "updates like it, so the policy acts blind. Check that the loop carries each step's new "
        "observation into the next."
    ),
    wait=5,
)
