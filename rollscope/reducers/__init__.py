"""Mergeable, masked, NaN-aware statistics that run inside jit."""
