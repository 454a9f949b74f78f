"""Whole runs, read from their records. Nothing here imports JAX."""
