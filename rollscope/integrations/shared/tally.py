"""A report's window for values that are on the host already."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

import numpy as np

from rollscope.callbacks.episodes.finished import Episode, summarize_episodes
from rollscope.callbacks.metrics import MetricsCallback
from rollscope.core.traced.members import record_of
from rollscope.reducers.stats import Series, Summary

_MERGES = {"mean": "mean", "min": "min", "p0": "min", "max": "max", "p100": "max"}


class Tally:
    """Gathers episodes, samples and reduced numbers, and gives the keys that they would get inside jit."""

    def __init__(self, metrics: MetricsCallback) -> None:
        self._metrics = metrics
        self._episodes: list[Episode] | None = None
        self._history: deque[Episode] = deque(maxlen=metrics.episode_window)
        self._total = 0
        self._samples: defaultdict[str, list[float]] = defaultdict(list)
        self._reduced: defaultdict[str, list[object]] = defaultdict(list)

    def add_episodes(self, episodes: Iterable[Episode]) -> None:
        self._episodes = [*(self._episodes or ()), *episodes]

    def add_samples(self, samples: Mapping[str, Iterable[float]]) -> None:
        for key, values in samples.items():
            self._samples[key].extend(values)

    def add_reduced(self, values: Mapping[str, object]) -> None:
        """Keep the latest of each. Under `"auto"`, keep all, to merge means, spreads and extremes."""
        for key, value in values.items():
            if self._metrics.report_every != "auto":
                self._reduced[key].clear()
            if value is not None:
                self._reduced[key].append(value)

    def drain(self) -> dict[str, object]:
        record = record_of({key: self._summary(key, values) for key, values in self._samples.items()})
        reduced = {key: self._merged(key) for key, values in self._reduced.items() if values}
        self._samples.clear()
        self._reduced.clear()
        return {**record.scalars, **record.histograms, **self._drain_episodes(), **reduced}

    def _merged(self, key: str) -> object:
        (name, _, statistic), values = key.rpartition("/"), np.asarray(self._reduced[key])
        if statistic == "std" and len(values) > 1:
            return np.sqrt(np.mean(values**2) + np.var(np.asarray(self._reduced.get(f"{name}/mean") or 0)))
        return getattr(values, _MERGES[statistic])() if statistic in _MERGES else self._reduced[key][-1]

    def _summary(self, key: str, values: list[float]) -> Summary:
        if np.asarray(values).dtype == bool:
            return Summary.of(Series(key, only="mean"), values)
        metrics = self._metrics
        return Summary.of(Series(key, percentiles=metrics.percentiles, histogram=metrics.histograms), values)

    def _drain_episodes(self) -> Mapping[str, object]:
        episodes, self._episodes = self._episodes, None
        if episodes is None:
            return {}
        values = summarize_episodes(
            episodes,
            percentiles=self._metrics.percentiles,
            histograms=self._metrics.histograms,
            history=self._history,
            window=self._metrics.episode_window,
            previous_total=self._total,
        )
        self._history.extend(episode for episode in episodes if episode.sound)
        self._total += sum(episode.sound for episode in episodes)
        return values
