"""Keep every test, and every process that a test starts, on this machine and out of the user's folders."""

import atexit
import os
import shutil
import tempfile

_scratch = tempfile.mkdtemp(prefix="rollscope-tests-")
atexit.register(shutil.rmtree, _scratch, ignore_errors=True)

os.environ.pop("WANDB_API_KEY", None)
os.environ.update(
    JAX_PLATFORMS="cpu",
    MLFLOW_DISABLE_TELEMETRY="true",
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

# Compiling is most of the suite's time, and many tests compile the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_scratch}/jax")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
