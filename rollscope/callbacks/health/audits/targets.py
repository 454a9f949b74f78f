"""Whether value targets are the values plus the raw advantages."""

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.audits.agents import Steps, first_envs, for_each_agent
from rollscope.callbacks.health.audits.audit import PASSED, Audit, Measure, Sums, Verdict, failed
from rollscope.callbacks.health.audits.products import Products, sums_of

_STANDARDISED = 2e-3


def _distances(steps: Steps, value: jax.Array, target: jax.Array) -> dict[str, jax.Array]:
    """How far the variances are from 1, by whichever of the two usual definitions is nearer."""
    arrays = {"gap": target - value, "target": target}
    arrays |= {} if steps.advantage is None else {"advantage": steps.advantage}
    sums = sums_of(count=steps.valid, **arrays, **{f"{name}²": array**2 for name, array in arrays.items()})
    count, share = sums["count"], 1 / sums["count"]
    squares = {name: sums[f"{name}²"] - share * sums[name] ** 2 for name in arrays}
    return {name: share * jnp.minimum(abs(x - count), abs(x - count + 1)) for name, x in squares.items()}


def raw_advantage(steps: Steps) -> jax.Array | None:
    """The targets hold it too, for a loop that gives none or a normalised one."""
    value, target = steps.value, steps.value_target
    if value is None or target is None:
        return steps.advantage
    if steps.advantage is None:
        return target - value
    is_normalised = _distances(steps, value, target)["advantage"] < _STANDARDISED
    return jnp.where(is_normalised, target - value, steps.advantage)


def _take(steps: Steps) -> Sums | None:
    value, target = steps.value, steps.value_target
    if value is None or target is None:
        return None
    distance = _distances(steps, value, target)
    # Targets that are themselves standardised are a choice, and look alike while the values are near zero.
    standardised = (distance["gap"] < _STANDARDISED) & (distance["target"] > 3 * distance["gap"])
    sums = {"updates": 1.0, "standardised": standardised}
    if steps.advantage is None:
        return sums
    columns = {"gap": target - value, "advantage": steps.advantage, "value": value}
    return {**sums, "products": Products.of(first_envs(steps.valid, 1024), **first_envs(columns, 1024))}


def _judge(sums: Sums) -> Verdict:
    if sums["standardised"] > max(1, 0.9 * sums["updates"]):
        return failed(
            f"value_target − value had a variance of 1, to within {_STANDARDISED}, in one update after "
            "another, so the targets were built from normalised advantages and the critic learns no returns. "
            "Add the raw advantages to the values, and normalise only those that the actor's loss uses."
        )
    if not (products := sums.get("products")):
        return PASSED
    gap, advantage, value = products.terms("gap", "advantage", "value")
    error = products.square(gap - advantage)
    for residual, fault in (
        (gap + value - advantage, "are the advantages alone"),
        (gap + advantage, "are the values minus the advantages"),
    ):
        if 1000 * products.square(residual) < error:
            return failed(
                f"The value targets {fault}, and differ from value + advantage by {error**0.5:.3g}. The "
                "critic then learns no returns. Use value_target = value + advantage."
            )
    return PASSED


TARGETS = Measure("targets", "rollout", for_each_agent(_take))
VALUE_TARGET_MISMATCH = Audit(
    "value_target_mismatch", ("rollout.value", "rollout.value_target"), (TARGETS,), _judge
)
