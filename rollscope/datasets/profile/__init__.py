"""The reward profile: group rollouts into tasks, tally them, and judge each task."""
