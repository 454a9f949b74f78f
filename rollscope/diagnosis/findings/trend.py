"""A return's course, measured against its own noise."""

import math

import numpy as np

from rollscope.diagnosis.findings.history import Seed


class Trend:
    """Of the returns under `name`, which must have a value.

    Attributes:
        smooth: The mean of each `width` reports in a row.
        noise: The standard deviation of one report's mean.
        spread: That of one episode's return.
    """

    def __init__(self, seed: Seed, name: str) -> None:
        self.name = name
        self.curve = seed.curve(f"{name}/mean")
        values = self.curve.values
        self.reports = len(values)
        self.width = min(max(self.reports // 10, 1), 5)
        self.smooth = np.convolve(values, np.full(self.width, 1 / self.width), "valid")
        self.start, self.end = float(self.smooth[0]), float(self.curve.part(0.9, 1).mean())
        self.noise = float(np.diff(values).std()) / math.sqrt(2) if self.reports > 1 else 0.0
        within, highs, lows = (seed.curve(f"{name}/{each}").values for each in ("std", "max", "min"))
        self.spread = math.hypot(self.noise, np.sqrt(np.mean(within**2)) if within.size else 0)
        self.extremes = (float(lows.min()), float(highs.max())) if lows.size and highs.size else None
        self._rounding = 1e-4 * float(abs(values).max())

    def is_clear(self, change: float, spreads: float = 1, errors: float = 5) -> bool:
        """Whether a change between smoothed values is beyond so many spreads, and so many standard errors."""
        luck = errors * self.noise * math.sqrt(2 / self.width)
        return change > max(luck, spreads * self.spread, self._rounding)

    @property
    def gain(self) -> float:
        """From the lowest early level, since the first episodes to end may be the lucky ones."""
        return self.end - float(self.smooth[: len(self.smooth) // 3 + 1].min())

    @property
    def creeps_up(self) -> bool:
        """Whether the last quarter is above the first, however slightly, by more than noise."""
        early, late = self.curve.part(0.05, 0.3), self.curve.part(0.75, 1)
        error = self.noise * math.sqrt(1 / len(early) + 1 / len(late))
        return late.mean() - early.mean() > max(2.5 * error, self._rounding)

    @property
    def is_constant(self) -> bool:
        return max(self.spread, np.ptp(self.curve.values)) <= self._rounding

    @property
    def headroom(self) -> float | None:
        """How far the best episode is above the usual one, for each unit that the worst is below it."""
        if self.extremes is None:
            return None
        (low, high), usual = self.extremes, float(self.curve.values.mean())
        return (high - usual) / max(usual - low, self._rounding, 1e-30)

    def step_of(self, index: int) -> int:
        """Where the smoothed value at `index` lies."""
        return int(self.curve.steps[index + self.width // 2])
