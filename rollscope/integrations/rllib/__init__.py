"""RLlib: `watch` for an algorithm, and its episode summary functions, which need no Ray."""

import lazy_loader

# Names load on first use, so that the env runners, which import `runner`, do not load JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
