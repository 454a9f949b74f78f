"""The Ray cluster that env workers run on."""

import os
from unittest.mock import patch

from rollscope.core.errors import require

ray = require("ray", extra="ray")


def connect() -> None:
    """Use the cluster that this process has joined or that `RAY_ADDRESS` names, or else start one.

    One that is started here stays on loopback, and ends with the process.
    """
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS"):
        ray.init()
        return
    # Despite its name, the second variable is what keeps Ray on loopback on Linux too. Ray read it on import.
    private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with both turned off, the dashboard's process starts, to ask cloud metadata addresses where it is.
    with patch.dict(os.environ, private), patch("ray._private.node.Node.start_api_server"):
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1")
