"""The half that runs inside jit: the monitor, its state, and the packets that it sends."""
