"""Start or join a Ray cluster, from a child that is watched and stopped like any server."""

import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rollscope.atomic import replacing
from rollscope.core.errors import require
from rollscope.local_ray import start_local_ray
from rollscope.servers.config import RaySettings
from rollscope.servers.supervisor import Supervisor


def start_ray(settings: RaySettings, supervisor: Supervisor, deadline: float) -> dict[str, str]:
    """Return the variables with which a plain `ray.init()` finds the cluster."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    if settings.address is None:
        # Despite its name, this is what keeps Ray on loopback on Linux too.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with tempfile.TemporaryDirectory() as scratch:
        address = Path(scratch, "address")
        command = [sys.executable, "-P", "-m", __name__, str(address)]
        child = supervisor.start(
            "ray", command, Path.cwd(), {**variables, "ROLLSCOPE_RAY": settings.model_dump_json()}
        )
        supervisor.wait_for_each([child], lambda _: address.exists(), "Starting", deadline)
        return {**variables, "RAY_ADDRESS": address.read_text()}


def _hold_cluster(settings: RaySettings, address_file: Path) -> None:
    ray = require("ray", extra="ray")
    if settings.address:
        ray.init(settings.address, log_to_driver=False)
    else:
        start_local_ray(**settings.model_dump(exclude={"address"}))
    is_remote_client = str(settings.address).startswith("ray://")
    with replacing(address_file) as draft:
        draft.write_text(str(settings.address) if is_remote_client else ray.get_runtime_context().gcs_address)
    while True:
        signal.pause()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _hold_cluster(RaySettings.model_validate_json(os.environ["ROLLSCOPE_RAY"]), Path(sys.argv[1]))
