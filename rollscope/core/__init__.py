"""Levels, signals, records, the callback protocol, the monitor and the reporter."""
