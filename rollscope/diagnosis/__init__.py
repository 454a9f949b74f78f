"""Says whether a run learns and, if it is broken, why. This is plain NumPy, which never imports JAX."""
