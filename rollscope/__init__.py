"""Jitted RL metrics for wandb and TensorBoard, from any training loop."""

import lazy_loader

# The names in __init__.pyi load on first use, so that the dataset commands and `--help` never import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
