"""Benchmarks. They keep wandb offline, and compile everything anew."""

import os

os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
os.environ.pop("JAX_DISABLE_MOST_OPTIMIZATIONS", None)
os.environ.update(
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_X_DISABLE_META="true",
)
