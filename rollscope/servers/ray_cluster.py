"""Start or join a Ray cluster, from a child that is watched and stopped like any server."""

import tempfile
from pathlib import Path

from rollscope import local_ray
from rollscope.servers.config.schema import RaySettings
from rollscope.servers.supervisor import Supervisor


def start_ray(settings: RaySettings, python: str, supervisor: Supervisor, deadline: float) -> dict[str, str]:
    """Return the variables with which a plain `ray.init()` finds the cluster."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    if settings.address is None:
        # Despite its name, this is what keeps Ray on loopback on Linux too.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with tempfile.TemporaryDirectory() as scratch:
        address = Path(scratch, "address")
        command = [python, "-P", local_ray.__file__, str(address)]
        child = supervisor.start(
            "ray", command, Path.cwd(), {**variables, "ROLLSCOPE_RAY": settings.model_dump_json()}
        )
        supervisor.wait_for_each([child], lambda _: address.exists(), "Starting", deadline)
        return {**variables, "RAY_ADDRESS": address.read_text()}
