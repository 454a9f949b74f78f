"""The Ray cluster that env workers run on."""

import os

from rollscope.core.errors import require
from rollscope.local_ray import start_local_ray

ray = require("ray", extra="ray")


def connect() -> None:
    """Use the cluster that this process has joined or that `RAY_ADDRESS` names, or else start one.

    One that is started here stays on loopback, and ends with the process.
    """
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS"):
        ray.init()
    else:
        start_local_ray()
