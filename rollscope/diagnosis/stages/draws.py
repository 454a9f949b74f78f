"""Part of the stage `rollout`: actions are draws from the stated log-probabilities, with fresh noise."""

from collections.abc import Iterator

import numpy as np

from rollscope.diagnosis.stages.update import Update
from rollscope.diagnosis.verdicts import CannotTell, Verdict, departs, matches

_LEAST_DRAWS = 100
_LARGEST_WEIGHT = 20


def log_probs(update: Update) -> Verdict | None:
    if update.rollout.keys().isdisjoint(("value", "log_prob")):  # it may be off-policy, and draw nothing
        return None
    update.require("Rollout.action", "Rollout.log_prob", to="test the draws of actions")
    if update.rollout["valid"].sum() < _LEAST_DRAWS:
        return None
    return _softmax_twice(update) or _against_entropy(update)


def _marks(update: Update) -> np.ndarray:
    """Mark each draw by its action, or if that is continuous by its noise. Other steps are NaN."""
    rollout = update.rollout
    names = rollout["action"] @ np.sqrt(np.arange(rollout["action"].shape[-1]) + np.pi)
    return np.where(rollout["valid"], rollout["log_prob"] if rollout["is_continuous"] else names, np.nan)


def _partners(update: Update, marks: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    """List the draws with which each might share its noise, and the fix if it does."""
    steps, envs = marks.shape
    if envs > 1:
        yield "neighbouring envs", "Split the key, so that each env has its own.", np.roll(marks, 1, axis=1)
    if steps > 1:
        yield "successive steps", "Split the key at each step, and carry the new one.", np.roll(marks, 1, 0)
    if update.earlier and (earlier := _marks(update.earlier)).shape == marks.shape:
        yield "successive updates", "Return the advanced key from the update, and use it next.", earlier
    if envs > 2:
        halfway = np.roll(marks, envs // 2, axis=1)
        yield "envs on different devices", "Fold the device's index into its key.", halfway


def fresh_noise(update: Update) -> Verdict | None:
    if not update.rollout.keys() >= {"action", "log_prob"} or update.rollout["valid"].sum() < _LEAST_DRAWS:
        return None
    return _correlated_noise(update) if update.rollout["is_continuous"] else _agreeing_actions(update)


def _pairs(update: Update) -> Iterator[tuple[str, str, np.ndarray, np.ndarray, np.ndarray]]:
    """Give each kind of partner that enough draws have: its name, its fix, a mask, and both sides' marks."""
    marks = _marks(update)
    for partners, fix, others in _partners(update, marks):
        if (paired := ~np.isnan(marks + others)).sum() >= _LEAST_DRAWS / 2:
            yield partners, fix, paired, marks[paired], others[paired]


def _correlated_noise(update: Update) -> Verdict | None:
    dimensions = update.rollout["action_dimensions"]
    for partners, fix, _, own, other in _pairs(update):
        # Noise that is held for some steps on purpose, as by gSDE, still changes a little with the state.
        spread, distance = own.var(), (own - other).var()
        limit = 1e-4 * spread if "steps" in partners else min(0.4 * spread, dimensions / 4)
        if spread > 0.05 and distance < limit:
            return departs(
                f"The log-probabilities of {partners} have a correlation of {1 - distance / spread / 2:.3f}, "
                f"so their actions have the same noise, from the same random key. {fix}",
                "random_key_reused",
            )
    return None


def _agreeing_actions(update: Update) -> Verdict | None:
    rollout, clear = update.rollout, []
    if rollout["action"].shape[-1] != rollout["action_dimensions"]:
        return None
    for partners, fix, paired, own, other in _pairs(update):
        # For independent draws, 1(a = a′) ÷ π(a) has a mean of at most 1.
        likeness = (own == other) * np.minimum(np.exp(-rollout["log_prob"][paired]), _LARGEST_WEIGHT)
        excess, deviation = likeness.sum() - own.size, np.sqrt(likeness @ likeness - own.size)
        if likeness.mean() > 1.25 and excess > 7 * deviation:
            clear.append((likeness.mean(), partners, fix))
    if not clear:
        return None
    # A shared key leaves few distinct draws, so other partners may agree by chance, but clearly less often.
    most = max(times for times, _, _ in clear)
    times, partners, fix = next(each for each in clear if each[0] > 0.95 * most)
    return departs(
        f"The actions of {partners} agree {times:.2f} times as often as independent draws from the policy "
        f"would, so they share a random key, or are not sampled at all. {fix}",
        "random_key_reused",
    )


def _softmax_twice(update: Update) -> Verdict | None:
    """Look for n probabilities between 1 ÷ (e + n − 1) and e times that, as logits from 0 to 1 give."""
    rollout = update.rollout
    if rollout["is_continuous"] or rollout["action_dimensions"] > 1:
        return None
    log_prob, count = rollout["log_prob"][rollout["valid"]], rollout["action"][rollout["valid"]].max() + 1
    floor = -np.log(np.e + count - 1)
    is_within = floor - 1e-4 < log_prob.min() and log_prob.max() < floor + 1 + 1e-4
    if count > 1 and is_within and (log_prob > floor + 0.98).mean() > 0.05:
        return departs(
            f"No action has a probability outside {np.exp(floor):.3f} to {np.exp(floor + 1):.3f}, and many "
            "are at that limit, so probabilities are passed as logits. Drop the softmax at the end of the "
            "network.",
            "log_prob_mismatch",
        )
    return None


def _against_entropy(update: Update) -> Verdict:
    """Use that −log π has a mean of the entropy, and for a Gaussian a variance of ½ for each dimension."""
    rollout = update.rollout
    log_prob, size = rollout["log_prob"][rollout["valid"]], abs(rollout["action"][rollout["valid"]])
    if not (entropies := update.entropies).size:
        raise CannotTell("the log-probabilities, which need Minibatch.entropy")
    dimensions = round(float(rollout["action_dimensions"] * rollout["is_continuous"]))
    mean, spread, entropy = log_prob.mean(), log_prob.var(), entropies[0]
    gap, margin = entropy + mean, 6 * np.sqrt(spread / log_prob.size) + 0.02 * max(dimensions, 1)
    if abs(gap) <= margin:
        return matches("actions are fresh draws from their log-probabilities")

    def is_near(found: float, wanted: float) -> bool:
        return abs(found - wanted) < margin / 2 + 0.05 * abs(wanted)

    # Squashed actions may have the same mean and variance, but not a Gaussian's long tail of unlikely ones.
    skew = np.mean((log_prob - mean) ** 3)
    is_one_gaussian = any(abs(2 * spread * n - 1) < 0.25 and skew < -0.5 / n**2 for n in (1, dimensions or 1))
    at_bound = (size == size.max()).mean()
    seen = f"−log_prob averages {-mean:.3g}, but the entropy is {entropy:.3g}."
    if not dimensions and mean > 0:
        cause = (
            "No discrete action has a positive log-probability, so these are probabilities, logits or "
            "negated. Store the log-softmax of the action's logit."
        )
    elif dimensions and spread < 0.01 and is_near(gap, dimensions / 2):
        cause = (
            "That is the density at the mean, so actions are not sampled and nothing is explored. Sample "
            "them while training, and take the mean only to evaluate."
        )
    elif dimensions > 1 and is_near(-mean, entropy / dimensions) and is_one_gaussian:
        cause = (
            f"That is the share of one of the action's {dimensions} dimensions, so the log-probability is "
            "not summed over them. Sum it over the last axis."
        )
    elif at_bound > 0.01 and 0 < gap < dimensions / 2 and spread < 0.85 * dimensions / 2:
        cause = (
            f"{at_bound:.0%} of the actions sit exactly at a bound, so the log-probability is that of the "
            "clipped action, which biases the gradient. Store the sample and its log-probability, and clip "
            "only what the env gets."
        )
    elif rollout["action_dimensions"] == 1 and not dimensions and abs(gap) > margin + 0.2 * abs(entropy):
        return departs(f"{seen} So the actions are no draws from this policy, or that is not its entropy.")
    else:
        raise CannotTell("log_prob and the entropy differ, as they may for squashed actions")
    return departs(f"{seen} {cause}", "log_prob_mismatch")
