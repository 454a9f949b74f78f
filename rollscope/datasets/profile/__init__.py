"""Group rollouts into tasks, tally them, and judge each task."""
