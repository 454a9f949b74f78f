"""Keep every test, and every process that a test starts, on this machine and out of the user's folders."""

import atexit
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

_scratch = tempfile.mkdtemp(prefix="rollscope-tests-")
atexit.register(shutil.rmtree, _scratch, ignore_errors=True)

os.environ.pop("WANDB_API_KEY", None)
os.environ.update(
    JAX_PLATFORMS="cpu",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_X_DISABLE_META="true",
    **{f"WANDB_{folder}": _scratch for folder in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")},
)

# Compiling is most of the suite's time. Many tests compile the same programs, and most run them only once.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# XLA's older code generator compiles three times as fast. The newest JAX runs with the one that users get.
if version("jaxlib").startswith(("0.9.", "0.10.")):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.fixture
def optimised(monkeypatch):
    """Let XLA optimise, for a test that trains for long or that reads the compiled program."""
    import jax

    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def _forbid_skipping(report):
    """CI installs all that the tests need, so there only the want of outside data may skip one."""
    if os.environ.get("ROLLSCOPE_CI") and report.skipped and "ROLLSCOPE_SAMPLES" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"CI must not skip this: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skipping((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skipping((yield))
