"""Check how a step's rollouts were sampled: by the trainer's policy, and with fresh noise for each."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollscope.diagnosis.grpo.step import Floats, Indices, Step, Tokens, group_sums, leaders
from rollscope.diagnosis.verdicts import Verdict, departs, matches

_KL_LIMIT, _SURE_KL, _LEAST_ESS = 0.02, 0.1, 0.5  # rounding in 16 bits gives a KL of about 0.001
_PATIENCE = 3
_LARGEST_LOG_RATIO = 10.0
_LEAST_GROUPS, _LEAST_LENGTH = 3, 8
_ROUNDING = 0.03  # of a log-probability, from one row of a batch to another
_SURPRISE = 5  # in nats, so that fewer than 1 in 100 sound groups are that alike


class Drift(NamedTuple):
    """How far the sampler is from the trainer, over tokens, and the KL of each rollout."""

    kl: float
    ess: float
    by_rollout: Floats


def drift_of(tokens: Tokens) -> Drift | None:
    """Estimate KL(sampler ‖ trainer) by k3, and the importance weights' effective share of the tokens."""
    if tokens.log_probs is None or tokens.sampler_log_probs is None or not tokens.mask.any():
        return None
    log_ratio = np.clip(tokens.log_probs - tokens.sampler_log_probs, -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    excess, counts = np.expm1(log_ratio), np.count_nonzero(tokens.mask, axis=1)
    sums, total = (excess - log_ratio).sum(axis=1), counts.sum()
    mean, mean_square = excess.sum() / total, np.square(excess).sum() / total
    ess = (1 + mean) ** 2 / max(1 + 2 * mean + mean_square, 1e-12)
    return Drift(float(sums.sum() / total), float(min(ess, 1)), sums / np.maximum(counts, 1))


def entropy_of(tokens: Tokens) -> float | None:
    """Give a token's mean entropy. Where that is not given, the sampled tokens' surprise estimates it."""
    log_probs = tokens.log_probs if tokens.sampler_log_probs is None else tokens.sampler_log_probs
    values = tokens.entropy if tokens.entropy is not None or log_probs is None else -log_probs
    count = np.count_nonzero(tokens.mask)
    return float(values.sum() / count) if values is not None and count else None


class Sampler:
    """Compares the sampler's log-probabilities with the trainer's."""

    def __init__(self) -> None:
        self._steps_apart = 0

    def judge(self, step: Step, drift: Drift | None) -> Verdict | None:
        if drift is None or step.tokens is None:
            return None
        self._steps_apart = (self._steps_apart + 1) * (drift.kl > _KL_LIMIT or drift.ess < _LEAST_ESS)
        # One wild token can raise a step's mean, but not the KL of most of its rollouts.
        if self._steps_apart < _PATIENCE and not np.median(drift.by_rollout) > _SURE_KL:
            agreement = matches(f"the sampler's KL from the trainer is under {_KL_LIMIT}")
            return None if self._steps_apart else agreement
        cause = (
            "They agree when one is shifted by a token, so they are not aligned."
            if _is_shifted(step.tokens)
            else "Check that the sampler gets each update's weights, and that both use one temperature, "
            "tokenisation and precision. If the sampler lags by design, weight the loss by the ratio."
        )
        detail = (
            f"The sampler's log-probabilities are not the trainer's: the KL is {drift.kl:.2g} a token, and "
            f"the effective sample size is {drift.ess:.0%}. {cause}"
        )
        worst = step.tokens.rollouts[drift.by_rollout.argmax()]
        return departs(detail, is_final=True, group=int(step.groups[worst]))


def _is_shifted(tokens: Tokens) -> bool:
    one, other = tokens.log_probs, tokens.sampler_log_probs
    if one is None or other is None:
        return False
    both = tokens.mask[:, 1:] & tokens.mask[:, :-1]
    shifted = (np.abs(a[:, 1:] - b[:, :-1])[both].mean() for a, b in ((one, other), (other, one)))
    return bool(both.any() and min(shifted) < 0.25 * np.abs(one - other)[tokens.mask].mean())


class Variety:
    """Looks for groups whose completions are all the same."""

    def __init__(self) -> None:
        self._share_before = 0.0

    def judge(self, step: Step) -> Verdict | None:
        tokens = step.tokens
        log_probs = tokens and (tokens.sampler_log_probs if tokens.log_probs is None else tokens.log_probs)
        rollouts = tokens.rollouts if tokens and log_probs is not None else np.arange(len(step.groups))
        groups, rewards = step.groups[rollouts], np.nan_to_num(step.rewards[rollouts])
        first, sizes = leaders(groups), group_sums(np.ones(len(groups)), groups)
        alike, is_telling = rewards == rewards[first], False
        if step.completions is not None:
            alike &= step.completions[rollouts] == step.completions[rollouts][first]
            is_telling = len(np.unique(step.completions)) >= _LEAST_GROUPS
        is_unlikely, is_proven = np.ones(len(groups), bool), np.zeros(len(groups), bool)
        if tokens and log_probs is not None:
            copies, has_pattern, varies = _copies(log_probs, tokens, first)
            is_unlikely = -log_probs.sum(axis=1) * (sizes - 1) > _SURPRISE
            alike &= copies
            is_proven, is_telling = copies & has_pattern & is_unlikely, is_telling or varies

        def throughout(flags: NDArray[np.bool_]) -> Indices:
            return np.unique(groups[(sizes > 1) & (group_sums(flags.astype(float), groups) == sizes)])

        if (total := len(np.unique(groups[sizes > 1]))) < _LEAST_GROUPS:
            return None
        before, self._share_before = self._share_before, len(throughout(alike)) / total
        # Short of proof, only a sudden onset tells a shared seed from a policy that has become sure.
        if len(same := throughout(is_proven)) < 0.25 * total and before < 0.3 and self._share_before >= 0.9:
            same = throughout(alike & is_unlikely)
        if not is_telling:
            return None
        if len(same) < max(_LEAST_GROUPS, 0.25 * total):
            return matches("no sign of a shared seed")
        detail = (
            f"In {len(same):,} of {total:,} groups every completion is the same, so they teach nothing. "
            "Give each rollout a seed of its own, and sample with a temperature above 0."
        )
        return departs(detail, is_final=True, group=int(same[0]))


def _copies(
    log_probs: NDArray[np.float32], tokens: Tokens, first: Indices
) -> tuple[NDArray[np.bool_], NDArray[np.bool_], bool]:
    """Say which rows repeat their group's first, which are too intricate to by chance, and if any differ.

    A uniform policy gives different tokens one log-probability, so a flat row proves nothing.
    """
    counts = np.count_nonzero(tokens.mask, axis=1)
    means, squares = (each.sum(axis=1) / np.maximum(counts, 1) for each in (log_probs, np.square(log_probs)))
    gaps = np.square(log_probs - log_probs[first]).sum(axis=1) / np.maximum(counts, 1)
    copies = (counts == counts[first]) & (gaps < _ROUNDING**2)
    has_pattern = (counts >= _LEAST_LENGTH) & (squares - means**2 > (10 * _ROUNDING) ** 2)
    return copies, has_pattern, bool(np.ptp(means) > _ROUNDING)
