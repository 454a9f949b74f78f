"""Episodes: counted inside jit, profiled by task, or summarised on the host once they are finished."""
