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
