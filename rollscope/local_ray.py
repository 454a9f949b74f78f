"""A Ray cluster that stays on this machine.

This file imports nothing of rollscope's, so that the Python of a server's environment can run it.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path


def start_local_ray(**resources: object) -> None:
    """Start and join a cluster on loopback, which contacts no other host and ends with the process."""
    import ray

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


def _hold_cluster(address_file: Path, address: str | None, **resources: object) -> None:
    """Join the cluster at `address`, or start one. Then write down its address, and stay."""
    import ray

    if address:
        ray.init(address, log_to_driver=False)
    else:
        start_local_ray(**resources)
    if not (address and address.startswith("ray://")):
        address = ray.get_runtime_context().gcs_address
    draft = address_file.with_suffix(".draft")
    draft.write_text(str(address))
    draft.replace(address_file)
    while True:
        signal.pause()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _hold_cluster(Path(sys.argv[1]), **json.loads(os.environ["ROLLSCOPE_RAY"]))
