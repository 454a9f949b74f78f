"""What the parts of `MetricsCallback` have in common."""

from collections.abc import Callable

from rollscope.core.callback import Callback


class Part(Callback):
    """The monitor drops an array of which no key is kept. Other work is for the part to skip, by `keeps`."""

    keeps: Callable[[str], bool] = staticmethod(lambda key: True)

    @property
    def wishes(self) -> tuple[str, ...]:
        """The signals without which something is missing, and the user is told so."""
        return self.needs
