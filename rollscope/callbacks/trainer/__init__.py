"""Callbacks that act on a whole run: evaluation, videos, checkpoints, early stopping and profiles."""
