"""The Ray cluster that env workers run on."""

import os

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
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    # With the dashboard off, its process would still start, to ask cloud metadata addresses where it runs.
    node = ray._private.node.Node
    start_dashboard, node.start_api_server = node.start_api_server, lambda *_, **__: None
    try:
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1")
    finally:
        node.start_api_server = start_dashboard
