"""Whether one dimension of the observation dwarfs the others, and the network sees it that way.

A network may normalise its input. That shows in the first update, while it is still as it was initialised:
its layers are calm, and its value is no function of that dimension alone.
"""

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.audits.agents import first_envs, steps_by_agent
from rollscope.callbacks.health.audits.audit import (
    PASSED,
    Audit,
    Measure,
    Sums,
    Taken,
    Verdict,
    failed,
    undecided,
)
from rollscope.callbacks.health.audits.products import Products, sums_of
from rollscope.core.callback import Signals
from rollscope.reducers.kernels import stacked
from rollscope.reducers.units import without_masks

_LARGE, _TIMES = 10, 30
_LAYERS, _VALUES = 4, 1024


def _take_sizes(signals: Signals, memory: jax.Array) -> Taken:
    found = {}
    for agent, whole in steps_by_agent(signals.rollout).items():
        steps = first_envs(whole, 512)
        if steps.obs is None or steps.obs.shape[-1] < 2 or not steps.floating_obs:
            continue
        obs = without_masks(steps.obs).reshape(steps.valid.size, -1)
        sizes = jnp.sqrt(jnp.ones(len(obs)) @ obs**2 / jnp.maximum(steps.valid.sum(), 1))
        largest = sizes.argmax()
        others = (sizes > 1e-3) & (jnp.arange(len(sizes)) != largest)
        sums = sums_of(count=others, logs=jnp.where(others, jnp.log(sizes), 0))
        usual, size = jnp.exp(sums["logs"] / sums["count"]), sizes[largest]
        dwarfs = (size > _LARGE) & (size > _TIMES * usual)
        seen = {
            "dimension": largest,
            "dimension²": largest**2,
            "size": size,
            "usual": usual,
            "dwarfs": dwarfs,
        }
        found[agent] = {"updates": 1.0, **{name: jnp.where(dwarfs, x, 0) for name, x in seen.items()}}
        if steps.value is not None:
            x = obs[:, largest].reshape(steps.valid.shape)
            shapes = {f"within {width}": jnp.clip(x, -width, width) for width in (2, 6, 20, 60)} | {
                "x": x,
                "size": abs(x),
            }
            is_first = steps.valid & (signals.clock.update == 0)
            found[agent]["first_values"] = Products.of(is_first, value=steps.value, **shapes)
    return Taken(found)


def _take_strain(signals: Signals, memory: jax.Array) -> Taken:
    """Large inputs pin a bounded activation to its bounds, and make any other large."""
    layers = [layer.ravel()[:_VALUES] for layer in signals.activations.hidden.values() if layer.size][
        :_LAYERS
    ]
    if not layers:
        return Taken({})
    sizes = abs(without_masks(stacked([jnp.resize(layer.astype(float), (_VALUES,)) for layer in layers])))
    strained = (sizes.mean(axis=1) > jnp.minimum(2, 0.8 * sizes.max(axis=1))).any()
    is_first = signals.clock.update == 0
    return Taken({"": {"firsts": is_first, "strained": is_first & strained}})


def _judge(sums: Sums, layers: Sums) -> Verdict:
    if (count := sums["dwarfs"]) <= sums["updates"] / 2:
        return PASSED
    if layers:
        is_raw = layers["strained"] > 0
    elif values := sums.get("first_values"):
        (value,), shapes = values.terms("value"), [name for name in values.names if name != "value"]
        is_raw = values.square(values.fit(value, *values.terms(*shapes))[1]) < 0.1 * values.variance(value)
    else:
        is_raw = sums["size"] > 100 * sums["usual"]
    if not is_raw:
        return undecided("one dimension is large, but the network may normalise it")
    dimension = sums["dimension"] / count
    is_one = abs(sums["dimension²"] / count - dimension**2) < 1e-3
    return failed(
        f"{f'Dimension {dimension:.0f}' if is_one else 'One dimension'} of the observation has a size of "
        f"{sums['size'] / count:.3g}, and the others of about {sums['usual'] / count:.2g}, so it drowns them "
        "in the first layer. Unless the network does so itself, normalise each dimension."
    )


SIZES = Measure("sizes", "rollout", _take_sizes, fades=False)
STRAIN = Measure("strain", "activations", _take_strain, fades=False)
OBSERVATION_SCALE = Audit("observation_scale", ("rollout.obs",), (SIZES, STRAIN), _judge)
