"""What the parts of `MetricsCallback` have in common."""

from collections.abc import Callable

from rollscope.core.callback import Callback


class Part(Callback):
    """One piece of `MetricsCallback`. It may use `keeps` to skip work for keys that are filtered out.

    Attributes:
        is_only_shown: Nothing depends on its arrays, so under `"auto"` they come from the reported update.
    """

    is_only_shown = False
    keeps: Callable[[str], bool] = staticmethod(lambda key: True)

    @property
    def expects(self) -> tuple[str, ...]:
        """The signals whose absence the notice at a run's start names."""
        return self.needs
