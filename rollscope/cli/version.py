"""`rollscope version`."""

import os
import platform
from importlib import metadata
from json import dumps

from rollscope.cli._arguments import Flag

_DEPENDENCIES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pydantic"),
    *("wandb", "tensorboardX", "tensorboard"),
    *("gymnasium", "gymnax", "jaxmarl", "brax", "playground", "nnx-ppo", "stable-baselines3", "ray"),
    *("httpx", "omegaconf", "starlette", "uvicorn", "uv"),
)


def version(*, json: Flag = False) -> None:
    """Print versions of rollscope, its dependencies and this machine.

    Example: `rollscope version --json`

    Args:
        json: Print one JSON object, in which an absent package is null.
    """
    devices, problem = _jax_devices()
    packages = {name: _installed(name) for name in _DEPENDENCIES}
    report = {
        "rollscope": _installed("rollscope"),
        "python": platform.python_version(),
        "os": platform.platform(),
        "cpus": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_gib": _memory_gib(),
        "jax_devices": devices if json else ", ".join(devices) or "none",
        **({"jax_error": problem} if problem else {}),
    }
    if json:
        print(dumps(report | {"dependencies": packages}, indent=2))
        return
    versions = {name: found or "not installed" for name, found in packages.items()}
    for name, value in (report | versions).items():
        print(f"{name:<19}{value}")


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _memory_gib() -> float | None:
    if not hasattr(os, "sysconf"):  # Windows
        return None
    return round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1)


def _jax_devices() -> tuple[list[str], str]:
    """Return the names of JAX's devices, and the error if it has none."""
    try:
        import jax

        return [f"{device.platform}:{device.id} ({device.device_kind})" for device in jax.devices()], ""
    except Exception as error:  # a broken JAX is just when this report is wanted
        return [], f"{type(error).__name__}: {error}"
