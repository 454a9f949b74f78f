"""Alarms. Their state lives on the device, so each seed has its own and a checkpoint keeps it."""
