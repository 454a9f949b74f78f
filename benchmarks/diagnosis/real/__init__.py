"""Bugs and sound options in the loops of other libraries, whose source is edited as it is loaded."""
