"""What the parts of `MetricsCallback` have in common."""

from collections.abc import Callable

from rollscope.core.callback import Callback


class Part(Callback):
    """The monitor drops an array of which no key is kept. Other work is for the part to skip, by `keeps`.

    Attributes:
        is_only_shown: Nothing depends on its arrays, so under `"auto"` they come from the reported update.
    """

    is_only_shown = False
    keeps: Callable[[str], bool] = staticmethod(lambda key: True)

    @property
    def expects(self) -> tuple[str, ...]:
        """The signals whose absence the notice at a run's start names."""
        return self.needs
