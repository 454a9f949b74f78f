"""A report's window for values that are on the host already."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollscope.callbacks.finished_episodes import Episode, summarize_episodes
from rollscope.callbacks.metrics import MetricsCallback
from rollscope.core.members import record_of
from rollscope.core.records import HISTOGRAM_BINS
from rollscope.reducers.stats import Series, Summary


class Tally:
    """Gathers finished episodes and loose samples, and gives the keys that they would get inside jit."""

    def __init__(self, metrics: MetricsCallback) -> None:
        self._metrics = metrics
        self._episodes: list[Episode] = []
        self._history: deque[Episode] = deque(maxlen=metrics.episode_window)
        self._total = 0
        self._samples: defaultdict[str, list[Any]] = defaultdict(list)

    def add(self, episodes: Iterable[Episode], samples: Mapping[str, Sequence[Any]]) -> None:
        self._episodes.extend(episodes)
        for key, values in samples.items():
            self._samples[key].extend(values)

    def drain(self, *, with_episodes: bool) -> dict[str, Any]:
        record = record_of({key: self._summary(key, values) for key, values in self._samples.items()})
        self._samples.clear()
        return {**record.scalars, **record.histograms, **(self._drain_episodes() if with_episodes else {})}

    def _summary(self, key: str, values: list[Any]) -> Summary:
        if np.asarray(values).dtype == bool:
            series = Series("", key, only="mean")
        else:
            metrics = self._metrics
            series = Series("", key, percentiles=metrics.percentiles, histogram=metrics.histograms)
        return Summary.of(series, values, HISTOGRAM_BINS)

    def _drain_episodes(self) -> dict[str, Any]:
        episodes, self._episodes = self._episodes, []
        values = summarize_episodes(
            episodes,
            percentiles=self._metrics.percentiles,
            histograms=self._metrics.histograms,
            history=self._history,
            window=self._metrics.episode_window,
            previous_total=self._total,
        )
        self._history.extend(episode for episode in episodes if episode.sound)
        self._total = int(values["episode/total"])
        return values
