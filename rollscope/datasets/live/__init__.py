"""Profile a run in progress, from its loop or from its growing files."""
