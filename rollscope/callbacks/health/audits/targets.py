"""Whether value targets are the values plus the raw advantages."""

import jax
import jax.numpy as jnp

from rollscope.callbacks.health.audits.agents import Steps, for_each_agent
from rollscope.callbacks.health.audits.audit import PASSED, Audit, Measure, Sums, Verdict, failed
from rollscope.callbacks.health.audits.products import Products, sums_of

_STANDARDISED = 2e-3


def distances_from_unit_variance(valid: jax.Array, **arrays: jax.Array) -> dict[str, jax.Array]:
    """By whichever of the two usual definitions of the variance is nearer."""
    sums = sums_of(count=valid, **arrays, **{f"{name}²": array**2 for name, array in arrays.items()})
    count = sums["count"]
    squares = {name: sums[f"{name}²"] - sums[name] ** 2 / count for name in arrays}
    return {name: jnp.minimum(abs(x / count - 1), abs(x / (count - 1) - 1)) for name, x in squares.items()}


def raw_advantage(steps: Steps) -> jax.Array | None:
    """The targets hold it too, for a loop that gives none or a normalised one."""
    if steps.value is None or steps.value_target is None:
        return steps.advantage
    if steps.advantage is None:
        return steps.value_target - steps.value
    distance = distances_from_unit_variance(steps.valid, advantage=steps.advantage)["advantage"]
    return jnp.where(distance < _STANDARDISED, steps.value_target - steps.value, steps.advantage)


def _take(steps: Steps) -> Sums | None:
    if steps.value is None or steps.value_target is None:
        return None
    gap = steps.value_target - steps.value
    distance = distances_from_unit_variance(steps.valid, gap=gap, target=steps.value_target)
    # Targets that are themselves standardised are a choice, and look alike while the values are near zero.
    standardised = (distance["gap"] < _STANDARDISED) & (distance["target"] > 3 * distance["gap"])
    sums = {"updates": 1.0, "standardised": standardised}
    if (few := steps.at_most(2048)).advantage is None:
        return sums
    columns = {"gap": few.value_target - few.value, "advantage": few.advantage, "value": few.value}
    return {**sums, "products": Products.of(few.valid, **columns)}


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
