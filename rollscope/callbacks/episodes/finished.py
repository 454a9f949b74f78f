"""The `episode/` keys on the host, for loops that hand over finished episodes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rollscope.callbacks.episodes.live import FIELDS, metric_key
from rollscope.core.records import Histogram, Media
from rollscope.core.traced.members import record_of
from rollscope.reducers.percentiles import checked_percentiles
from rollscope.reducers.stats import Series, Summary
from rollscope.reducers.tree import Tree, join, named_leaves


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One finished episode.

    Attributes:
        reward: Its return. An episode whose return is not finite is faulty.
        truncated: Whether a time limit ended it, or None if that is unknown.
        returns: By agent or reward term.
        policies: Each agent's policy.
        metrics: One number for each name; nested mappings become `name/child`.
        timings: Seconds by name. These count even when the episode is faulty.
        histograms: Values by name, pooled over episodes.
        media: A `Video` or text by name. The latest episode's is logged.
    """

    reward: float
    length: int
    truncated: bool | None = None
    returns: Mapping[str, float] = field(default_factory=dict)
    policies: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, Tree] = field(default_factory=dict)
    timings: Mapping[str, float] = field(default_factory=dict)
    histograms: Mapping[str, Sequence[float]] = field(default_factory=dict)
    media: Mapping[str, Media] = field(default_factory=dict)
    faulty: bool = False

    @property
    def sound(self) -> bool:
        return not self.faulty and math.isfinite(self.reward)


def summarize_episodes(
    episodes: Iterable[Episode],
    *,
    percentiles: Iterable[float] = (),
    histograms: bool = False,
    history: Sequence[Episode] = (),
    window: int = 0,
    previous_total: int = 0,
) -> dict[str, float | Histogram | Media]:
    """Compute the keys that `Level.EPISODES` gives inside jit, ready for `Reporter.log`.

    >>> summary = summarize_episodes([Episode(reward=1, length=4), Episode(reward=3, length=6)])
    >>> summary["episode/count"], summary["episode/return/mean"], summary["episode/length/max"]
    (2.0, 2.0, 6.0)

    Args:
        episodes: Those that ended since the last report.
        history: Earlier ones, oldest first, from which fewer than `window` new episodes are topped up.
        previous_total: The last report's `episode/total`.
    """
    episodes, levels = list(episodes), checked_percentiles(percentiles)
    new = [episode for episode in episodes if episode.sound]
    earlier = (
        [episode for episode in history if episode.sound][len(new) - window :] if len(new) < window else []
    )

    samples: dict[str, list[float]] = defaultdict(list)
    means: dict[str, list[float]] = defaultdict(list)
    pooled: dict[str, list[float]] = defaultdict(list)
    for episode in [*earlier, *new]:
        samples["episode/return"].append(episode.reward)
        samples["episode/length"].append(episode.length)
        if episode.truncated is not None:
            means["episode/truncated_rate"].append(episode.truncated)
        for name, total in episode.returns.items():
            samples[f"episode/return/{name}"].append(total)
            if name in episode.policies:
                samples[f"episode/return/policy/{episode.policies[name]}"].append(total)
        for name, value in named_leaves(episode.metrics).items():
            samples[metric_key(name)].append(value)
        for name, many in episode.histograms.items():
            pooled[join("episode/histograms", name)].extend(many)
    for episode in episodes:
        for name, seconds in episode.timings.items():
            means[join("episode/timings", name)].append(seconds)

    series = [(Series(key, FIELDS, None, levels, histograms), found) for key, found in samples.items()]
    series += [(Series(key, only="mean"), found) for key, found in means.items()]
    record = record_of(
        {
            "episode/count": len(new),
            "episode/total": previous_total + len(new),
            "episode/faulty": len(episodes) - len(new) or None,
            **{one.name: Summary.of(one, found) for one, found in series},
            **{key: Histogram.of(found) for key, found in pooled.items()},
            **{join("episode/media", name): item for episode in new for name, item in episode.media.items()},
        }
    )
    return {key: value for entries in record.entries() for key, value in entries.items()}
