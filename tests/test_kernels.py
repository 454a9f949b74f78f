"""What `ALL` costs, in kernels. Each takes time to compile and to launch, so no feature may add any."""

import json

import pytest

from tests.helpers import output_of, python

COUNT = """
from benchmarks.kernels import kernels
from rollscope import ALL, NONE, MetricsCallback

print((kernels(MetricsCallback(ALL)) - kernels(MetricsCallback(NONE))).tolist())
"""
# These are 1 to 3% above the counts in docs/performance.md, as XLA chooses some fusions by the processor.
MOST = {"compiled": 342, "launched by an update": 2420, "launched by a report": 114}


@pytest.mark.slow
def test_all_adds_no_more_kernels_than_it_did():
    as_users_compile = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    counts = json.loads(output_of(python("-c", COUNT, **as_users_compile)).splitlines()[-1])
    added = dict(zip(MOST, counts, strict=True))
    assert all(0 < added[name] <= MOST[name] for name in MOST), added
