"""`python -m benchmarks [NAME...]` prints the rows of docs/performance.md."""

import subprocess
import sys

NAMES = (
    "overhead",
    "report_cost",
    "releases",
    "kernels",
    "percentiles",
    "compile_time",
    "startup",
    "growth",
    "loading",
    "profile_speed",
    "grpo_speed",
    "diagnosis",
)

for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
