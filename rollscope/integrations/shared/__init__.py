"""What the integrations with other libraries' loops have in common."""

import importlib
import random

import numpy as np


def _import_without_drawing(*modules: str) -> None:
    """Import modules that draw from the global generators as they load, which a loop may have seeded."""
    python, numpy = random.getstate(), np.random.get_state()
    for module in modules:
        importlib.import_module(module)
    random.setstate(python)
    np.random.set_state(numpy)


_import_without_drawing("jax", "rich.style")
