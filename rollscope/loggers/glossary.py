"""What each key means. TensorBoard's descriptions and the tables of docs/keys.md are made from this."""

import re
from dataclasses import dataclass
from functools import cached_property

_ANY_STATISTIC = r"mean|std|min|max|nonfinite|p[\d.e-]+"
_STATISTIC = f"(?:/(?P<statistic>{_ANY_STATISTIC}))?"
_PLACEHOLDER = f"(?!(?:{_ANY_STATISTIC})$).+?"  # `episode/return/mean` has no part named "mean"
_STATISTICS = {
    "mean": "the mean",
    "std": "the standard deviation",
    "min": "the least",
    "max": "the greatest",
    "nonfinite": "the count of values that are not finite",
}
BOUNDS = ("/ci_low", "/ci_high")
FINAL_SCORE = (
    "A seed's final score is its mean return over the last tenth of the steps. "
    "A setting's is the interquartile mean (IQM) of its seeds' scores."
)


@dataclass(frozen=True)
class Entry:
    """One key with its meaning. It may have a `<placeholder>`, and ends with … if it has statistics."""

    key: str
    meaning: str
    reading: str = ""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        name = _PLACEHOLDER.join(map(re.escape, re.split("<.*?>", self.key.removesuffix("…"))))
        # An array that is a tree has a key for each leaf.
        return re.compile(f"{name}(?:/.+?)??{_STATISTIC}" if self.key.endswith("…") else f"{name}(?:/.+)?")


# fmt: off
ENTRIES = {
    "LOSSES": (
        Entry("losses/actor…", "The actor's loss, which in PPO is the clipped objective",
              "It stays near zero, and is no measure of progress"),
        Entry("losses/critic…", "The critic's loss, which in the trainer is ½ mean((V − G)²)",
              "It is in the units of the scaled reward"),
        Entry("losses/regularization…", "The weighted entropy bonus, as a loss"),
        Entry("losses/<name>…", "A loss term of the loop's own"),
        Entry("learning_rate", "The latest learning rate"),
        Entry("learning_rate/<name>", "The latest of one learning rate, where the loop gives several"),
        Entry("minibatch/<name>…", "What the loop gives as `Minibatch.metrics`, such as Q-values"),
    ),
    "ACTOR_EXTRA": (
        Entry("loglikelihood…", "The log-probability of the actions taken", "It rises as the policy commits"),
        Entry("losses/clipping_fraction…", "The share of samples with abs(r − 1) > ε",
              "From 0.01 to 0.3 is usual. At zero the policy is stuck, and above 0.3 steps are too large"),
        Entry("policy/entropy…", "The policy's mean entropy in each minibatch", "It should fall slowly"),
        Entry("policy/approx_kl…", "How far the policy has moved, as mean(r − 1 − log r) of each minibatch",
              "From 0.0005 to 0.02 is usual. Far below, the policy is stuck. Above 0.1 it leaps"),
        Entry("policy/first_ratio_error", "The largest abs(r − 1) on an update's first minibatch",
              "It is zero up to rounding, or the loop has a bug"),
    ),
    "CRITIC_EXTRA": (
        Entry("losses/predicted_value…", "V during the rollout"),
        Entry("losses/advantages…", "The advantages before normalising"),
        Entry("losses/critic_R^2…", "1 − mean((G − V)²) / Var(G) of each minibatch",
              "1 is perfect, and 0 is no better than a constant"),
        Entry("critic/explained_variance", "1 − Var(G − V) / Var(G) over the rollout",
              "0 is no better than a constant. It is noise once a solved task makes G nearly constant"),
        Entry("critic/bias", "mean(V − G)", "It is the offset to which explained variance is blind"),
    ),
    "ROLLOUT_STATS": (
        Entry("rollout_batch/reward…", "The rewards, before the trainer scales them"),
        Entry("rollout_batch/action…", "The actions, before clipping"),
        Entry("rollout_batch/action_by_dimension", "A table of each dimension of the actions"),
        Entry("rollout_batch/done_rate", "The share of steps that end an episode"),
        Entry("rollout_batch/truncation_rate", "The share of steps at which a time limit ends an episode"),
    ),
    "ROLLOUT_OBS": (
        Entry("rollout_batch/obs…", "The observations, before the trainer normalises them"),
        Entry("rollout_batch/obs_by_dimension", "A table of each dimension of the observations",
              "It shows a dimension that is stuck, or on another scale"),
    ),
    "ENV_METRICS": (Entry("env/<name>…", "What the env reports at each step"),),
    "NETWORK_METRICS": (Entry("net/<name>…", "What the network sows as `nnx.Intermediate`"),),
    "GRAD_NORM": (
        Entry("grad_norm…", "The norm of all gradients, before clipping",
              "If it is always above `max_grad_norm`, every step is clipped"),
    ),
    "WEIGHTS": (Entry("weights…", "All trainable parameters, pooled"),),
    "LAYERS": (
        Entry("layers/<array>/weight_norm", "The norm of one array of parameters"),
        Entry("layers/<array>/grad_norm", "The mean norm of one array's gradient"),
        Entry("layers/<array>/update_norm", "The mean norm of what the optimiser adds to one array"),
        Entry("layers/<array>/update_ratio", "The update's norm ÷ the array's",
              "From 0.0002 to 0.01 is usual"),
        Entry("layers/<layer>/dormant_share",
              "The share of units whose mean absolute activation is at most 0.025 of the layer's",
              "Growth means lost capacity"),
        Entry("layers/<layer>/saturated_share",
              "The share of units whose standard deviation over the batch is under 0.001",
              "It catches stuck tanh units"),
        Entry("layers/<layer>/effective_rank",
              "For a layer that feeds a head, exp(entropy of its singular values scaled to sum 1)",
              "Compare it with the layer's width"),
    ),
    "EPISODES": (
        Entry("episode/return…", "Each episode's return, summed over agents and reward terms",
              "It is the env's own score, where that is known"),
        Entry("episode/return/<part>…", "The return of one agent or reward term"),
        Entry("episode/return/policy/<name>…", "The returns of the agents that `policies=` gives this name"),
        Entry("episode/reward_sum…", "Each episode's sum of the rewards that reached the learner",
              "It is logged beside the env's own score"),
        Entry("episode/length…", "Each episode's number of steps"),
        Entry("episode/is_success…", "What the env said of each episode on its last step"),
        Entry("episode/<name>…", "An env metric, reduced over each episode"),
        Entry("episode/count", "The episodes that ended in this report"),
        Entry("episode/total", "The episodes that have ended so far"),
        Entry("episode/truncated_rate", "The share of episodes that a time limit ended",
              "It is left out when the loop gives no `truncated`"),
        Entry("episode/faulty", "The episodes that had a reward which is not finite",
              "They count nowhere else"),
        Entry("tasks/<name>…", "The episodes of this report, profiled by task"),
    ),
    "THROUGHPUT": (
        Entry("throughput/train_sps", "Env steps a second for each seed, from the second report on",
              "Compiling, evaluation, videos and checkpoints are kept out"),
        Entry("throughput/eval_sps", "Env steps a second in an evaluation"),
        Entry("throughput/compile_seconds", "The time spent compiling so far"),
        Entry("throughput/logging_seconds", "The host's time spent logging so far, mostly in other threads"),
        Entry("throughput/dropped_records", "The records that a slow logger lost, if there are any"),
    ),
}
# fmt: on

SYMBOLS = {
    "r": "r is the new probability of an action ÷ the old one",
    "V": "V is the critic's prediction",
    "G": "G is the critic's target",
}

# So that `episode/count` is no `episode/<name>`.
_MOST_FIXED_FIRST = sorted(
    (entry for entries in ENTRIES.values() for entry in entries),
    key=lambda entry: -len(entry.key.removesuffix("…").partition("<")[0]),
)
_RARELY_READ = ("layers/", "rollout_batch/", "weights", "loglikelihood", "critic/bias", "throughput/")


def description_of(key: str) -> str:
    """Describe one of our keys. The text quotes nothing of the key, so it is safe as Markdown."""
    entry, statistic = _looked_up(key)
    if not entry:
        return ""
    symbols = [words for symbol, words in SYMBOLS.items() if re.search(rf"\b{symbol}\b", entry.meaning)]
    sentences = [
        "In evaluation" * key.startswith("eval/"),
        entry.meaning,
        statistic and f"This is {_STATISTICS.get(statistic, f'percentile {statistic[1:]}')} in each report",
        "It bounds a 95% interval of the interquartile mean over seeds" * key.endswith(BOUNDS),
        entry.reading * (statistic in ("", "mean") and not key.endswith(BOUNDS)),  # it is false of a spread
        *symbols,
    ]
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def is_detail(key: str) -> bool:
    """Tell whether it is one of our keys that people look at only when they search for a cause."""
    entry, statistic = _looked_up(key)
    is_minor = statistic not in ("", "mean", "nonfinite") or key.startswith(_RARELY_READ)
    return key.endswith(BOUNDS) or (entry is not None and is_minor)


def _looked_up(key: str) -> tuple[Entry | None, str]:
    name = key.removeprefix("eval/").removesuffix(BOUNDS[0]).removesuffix(BOUNDS[1])
    for entry in _MOST_FIXED_FIRST:
        if match := entry.pattern.fullmatch(name):
            return entry, match.groupdict().get("statistic") or ""
    return None, ""
