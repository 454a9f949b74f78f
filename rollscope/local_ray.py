"""A Ray cluster that stays on this machine."""

import os

from rollscope.core.errors import require


def start_local_ray(**resources: object) -> None:
    """Start and join a cluster on loopback, which contacts no other host and ends with the process."""
    ray = require("ray", extra="ray")
    # Despite its name, the second variable is what keeps Ray on loopback on Linux too. Ray read it on import.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    # With the dashboard and usage statistics off, Ray still starts the dashboard's process, whose one
    # remaining job is to ask the cloud metadata addresses where it runs. No setting turns that off.
    node = ray._private.node.Node
    start_dashboard, node.start_api_server = node.start_api_server, lambda *_, **__: None
    try:
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **resources)
    finally:
        node.start_api_server = start_dashboard
