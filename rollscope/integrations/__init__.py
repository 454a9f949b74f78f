"""Metrics from training loops that other libraries own: one module for each library."""
