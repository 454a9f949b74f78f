"""Which groups of keys to log."""

import re
from enum import Flag, auto
from typing import Self

from rollscope.core.errors import InputError


class Level(Flag):
    """Flags that combine with `|`, `&` and `~`, and parse from text: `Level("losses,weights")`."""

    NONE = 0
    LOSSES = auto()
    ACTOR_EXTRA = auto()
    CRITIC_EXTRA = auto()
    ROLLOUT_STATS = auto()
    ROLLOUT_OBS = auto()
    ENV_METRICS = auto()
    NETWORK_METRICS = auto()
    GRAD_NORM = auto()
    WEIGHTS = auto()
    LAYERS = auto()
    EPISODES = auto()
    HEALTH = auto()
    THROUGHPUT = auto()
    BASIC = LOSSES | EPISODES | THROUGHPUT
    ALL = (THROUGHPUT << 1) - 1  # type: ignore[operator]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read names in any case, joined by commas. A leading `~` takes a flag out: `"all,~layers"`."""
        level = ~cls(0) if text.lstrip().startswith("~") else cls(0)
        for word in re.findall(r"[^\s,|+]+", text) or [text]:
            name = word.removeprefix("~").replace("-", "_").upper()
            if name not in cls.__members__:
                choices = ", ".join(choice.lower() for choice in cls.__members__)
                raise InputError(f"Unknown level {word!r}. Choose from: {choices}.")
            level = level & ~cls[name] if word.startswith("~") else level | cls[name]
        return level

    @classmethod
    def _missing_(cls, value: object) -> Self:
        return cls.parse(value) if isinstance(value, str) else super()._missing_(value)


ALL = Level.ALL
BASIC = Level.BASIC
NONE = Level.NONE


def asked_by_name(level: Level, flag: Level) -> bool:
    """Say whether `flag` was chosen itself, rather than swept in by `BASIC` or by most of `ALL`."""
    nearly_all = len(level) > len(~level) * 2
    return not (nearly_all or (BASIC in level and flag in BASIC))
