"""What `HEALTH` keeps on the device from one update to the next."""

from dataclasses import dataclass, field, fields
from typing import Self

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax import serialization, struct

from rollscope.core.signals.parameters import COORDINATES
from rollscope.diagnosis.memory import Memories


@dataclass(frozen=True)
class HostLink:
    """Lets `flax.serialization` save the host's latches with the carry. To JAX, all links are equal."""

    memories: Memories = field(compare=False)


class HealthCarry(struct.PyTreeNode):
    """Baselines from the run's start, and counts that place each row and sample.

    Attributes:
        origin: A fingerprint of the first update's rows, which tells apart runs that share a monitor.
        tick: How many signals were observed.
        progress: Sums over the first rollouts, and fading sums over the latest.
        first_value: The critic's mean in the first rollout.
        truncations: How many samples a truncation set off, the update of the last of them, and how many
            had been scheduled when a sample last held a truncation.
        coordinates: A few of the parameters, as they were last observed.
        update_sum: What the optimiser has added to those since.
    """

    host: HostLink = struct.field(pytree_node=False)
    origin: jax.Array
    tick: jax.Array
    progress: jax.Array
    first_value: jax.Array
    first_entropy: jax.Array
    truncations: jax.Array
    coordinates: jax.Array
    update_sum: jax.Array

    @classmethod
    def start(cls, host: HostLink) -> Self:
        return cls(
            host,
            origin=jnp.uint32(0),
            tick=jnp.uint32(0),
            progress=jnp.zeros((2, 6), float),
            first_value=jnp.full((), jnp.nan, float),
            first_entropy=jnp.full((), jnp.nan, float),
            truncations=jnp.zeros(3, jnp.int32),
            coordinates=jnp.full(COORDINATES, jnp.nan, float),
            update_sum=jnp.zeros(COORDINATES, float),
        )


_ARRAYS = [each.name for each in fields(HealthCarry) if each.name != "host"]


def _as_dict(carry: HealthCarry) -> dict[str, jax.Array | str]:
    is_known = not isinstance(carry.tick, jax.ShapeDtypeStruct | jax.core.Tracer)
    tick = int(np.max(carry.tick)) if is_known else None
    memory = msgspec.json.encode(carry.host.memories.saved(tick)).decode()
    return {"memory": memory, **{name: getattr(carry, name) for name in _ARRAYS}}


def _from_dict(template: HealthCarry, saved: dict[str, jax.Array]) -> HealthCarry:
    template.host.memories.load(msgspec.json.decode(str(saved["memory"])))
    return template.replace(
        **{name: np.asarray(saved[name], getattr(template, name).dtype) for name in _ARRAYS}
    )


serialization.register_serialization_state(HealthCarry, _as_dict, _from_dict, override=True)
