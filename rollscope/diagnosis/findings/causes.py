"""Findings that say why a return is poor. Good runs show most of these signs too, so the return has a say."""

import numpy as np

from rollscope.diagnosis.findings import keys
from rollscope.diagnosis.findings.curves import LEAST_REPORTS, Conclusion, RunCurves
from rollscope.diagnosis.verdicts import CannotTell, number

# The keys that witness a step's size: what each is called, its usual value, and what is far below that.
_SMALL_STEPS = {
    keys.KL: ("an approximate KL", 0.005, 1e-4),
    keys.UPDATE_RATIO: ("an update ratio", 0.001, 2e-4),
    keys.RATE: ("a peak learning rate", 0.0003, 4e-5),
}
_ROUNDING_KL = 1e-12
_HIGH_KL, _RUINOUS_KL = 0.1, 0.25


def learning_rate_too_low(run: RunCurves) -> Conclusion | None:
    """Read the rate at its peak and the rest from the first half, since an annealed rate ends near zero."""
    returns = run.all_returns
    curves = {key: run.seed.curve(key) for key in _SMALL_STEPS}
    sizes = {key: float(np.median(curve.part(0, 0.5))) for key, curve in curves.items() if curve.values.size}
    if keys.RATE in sizes:
        sizes[keys.RATE] = float(curves[keys.RATE].values.max())
    if abs(sizes.get(keys.KL, 1)) < _ROUNDING_KL:  # as with one gradient step for each rollout
        del sizes[keys.KL]
    if not sizes:
        raise CannotTell(f"{keys.KL} (ACTOR_EXTRA)")
    margin = 4 if len(sizes) == 1 else 1
    if any(margin * size > _SMALL_STEPS[key][2] for key, size in sizes.items()):
        return None
    # The rate alone says least, since large models learn well with a tiny one.
    is_slow = run.gained_under(0.5 if sizes.keys() == {keys.RATE} else 2)
    is_far_from_best = (returns.headroom or 0) > 4 and run.gained_under(4)
    if not (is_slow or is_far_from_best):
        return None
    step = int(returns.curve.steps[-1])
    seen = ", ".join(
        f"{_SMALL_STEPS[key][0]} of {number(size)} (usually about {_SMALL_STEPS[key][1]})"
        for key, size in sizes.items()
    )
    return Conclusion(
        step,
        f"Updates had {seen}, and by step {step:,} the return went only from {number(returns.start)} to "
        f"{number(returns.end)}. The policy hardly moves. Try a learning rate {_better_rate(sizes)}.",
    )


def _better_rate(sizes: dict[str, float]) -> str:
    if keys.RATE in sizes:
        return f"near {_SMALL_STEPS[keys.RATE][1]}"
    key = keys.UPDATE_RATIO if keys.UPDATE_RATIO in sizes else keys.KL
    shortfall = _SMALL_STEPS[key][1] / max(sizes[key], _ROUNDING_KL)
    return f"about {float(f'{shortfall**0.5 if key == keys.KL else shortfall:.1g}'):,.0f} times higher"


def learning_rate_too_high(run: RunCurves) -> Conclusion | None:
    """Read up to the fall, if there was one. A policy that is wrecked early has no KL afterwards."""
    kl = run.curve(keys.KL, "ACTOR_EXTRA")
    is_lasting = len(kl.values) >= LEAST_REPORTS and np.median(kl.part(0, 0.5)) > _RUINOUS_KL
    if run.fall is None and not is_lasting and not run.gained_under(1):
        return None
    values = kl.values if run.fall is None else kl.between(last=run.returns.step_of(run.fall))
    high = np.flatnonzero(values > _HIGH_KL)
    if not high.size or (high.size < 3 and values.max() < _RUINOUS_KL):
        return None
    step = int(kl.steps[high[0]])
    clipped = run.seed.curve(keys.CLIPPED).values
    share = f", and up to {clipped.max():.0%} of the samples were clipped" if clipped.size else ""
    return Conclusion(
        step,
        f"The approximate KL passed {_HIGH_KL} at step {step:,} and reached {number(values.max())}, where "
        f"under 0.02 is usual{share}. Updates take the policy far beyond what their data supports. Try a "
        "learning rate 10 times lower, or fewer epochs.",
    )


def exploration_ended(run: RunCurves) -> Conclusion | None:
    entropy = run.curve(keys.ENTROPY, "ACTOR_EXTRA")
    if not (run.is_flat and run.has_no_reward):
        return None
    first, last = entropy.values[0], entropy.part(0.9, 1).mean()
    floor = first / 10 if first > 0 else first - 2  # a Gaussian's entropy may be negative
    if last > floor:
        return None
    step = int(entropy.steps[np.argmax(entropy.values <= floor)])
    return Conclusion(
        step,
        f"The entropy fell from {number(first)} to under {number(floor)} by step {step:,}, while every "
        f"episode's return was {number(run.returns.end)}. The policy settled before it found any reward, and "
        "now it will not. Try a larger entropy bonus, a shaped reward or an easier start.",
    )


def critic_swamps_actor(run: RunCurves) -> Conclusion | None:
    critic, actor = run.curve(keys.CRITIC_GRAD, "LAYERS"), run.curve(keys.ACTOR_GRAD, "LAYERS")
    # A policy that has become certain has no gradient, so only the start tells.
    large, small = (float(np.median(curve.part(0, 0.25))) for curve in (critic, actor))
    if not (run.went_badly and 0 < 100 * small < large and 30 * actor.values[0] < critic.values[0]):
        return None
    step = int(critic.steps[len(critic.part(0, 0.25)) - 1])
    return Conclusion(
        step,
        f"Up to step {step:,} the critic's gradient norm was about {number(large)}, and the actor's "
        f"{number(small)}. Where they share layers or one clipping norm, the critic's loss decides the step. "
        "Try scaling the rewards, or a lower weight for the critic's loss.",
    )


def every_step_clipped(run: RunCurves) -> Conclusion | None:
    norms, limit = run.curve(keys.GRAD_NORM, "GRAD_NORM"), run.config.get("max_grad_norm", "")
    if not isinstance(limit, int | float | None):
        raise CannotTell("max_grad_norm in the config")
    if not run.went_badly or not limit or not 0 < 10 * limit < norms.values.min():
        return None
    step = int(norms.steps[-1])
    return Conclusion(
        step,
        f"Up to step {step:,} no report's gradient norm was under {number(norms.values.min())}, and "
        f"max_grad_norm is {number(limit)}. Clipping then shrinks small gradients along with the large one, "
        "until the optimiser's epsilon hides them. Try scaling the rewards, or a higher limit.",
    )


def actions_at_bounds(run: RunCurves) -> Conclusion | None:
    """Look for actions that outgrow their start or pile up at extremes, since no bounds are logged."""
    mean, std = (run.curve(f"{keys.ACTION}/{each}", "ROLLOUT_STATS") for each in ("mean", "std"))
    if not run.went_badly or len(mean.values) != len(std.values):
        return None
    sizes = np.hypot(mean.values, std.values)
    lows, highs = (run.seed.curve(f"{keys.ACTION}/{each}").values for each in ("p0", "p100"))
    step = int(mean.steps[-1])
    bound = highs.max() if lows.size and highs.size and highs.max() == -lows.min() else np.nan
    if 0 < 5 * sizes[0] < sizes[-1]:
        seen = f"the actions' root mean square grew from {number(sizes[0])} to {number(sizes[-1])}"
    elif sizes[0] / 0.8 < bound < sizes[-1] / 0.97:
        seen = f"the actions' root mean square was {number(sizes[-1])}, and none was beyond ±{number(bound)}"
    else:
        return None
    return Conclusion(
        step,
        f"By step {step:,} {seen}. Once actions are clipped or squashed to a bound, a change in the policy "
        "changes nothing in the env. Try a smaller entropy bonus, a penalty on large actions, or a lower "
        "learning rate.",
    )
