"""Findings, which read a run's logged curves alone."""
