"""Five percentiles through `describe`, which also masks NaN and takes moments, beside `jnp.percentile`."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.measuring import interleaved, ratios, row, seconds, spread
from benchmarks.workloads import PERCENTILES
from rollscope import describe

KERNELS = {
    "sort": jax.jit(lambda values: jnp.percentile(values, jnp.array(PERCENTILES, float))),
    "select": jax.jit(lambda values: describe(values, percentiles=PERCENTILES)),
}


def timed(kernel, values, calls):
    return seconds(lambda: [jax.block_until_ready(kernel(values)) for _ in range(calls)])


if __name__ == "__main__":
    for size, calls in ((8192, 50), (131_072, 5), (1_000_000, 2)):
        values = jax.random.normal(jax.random.key(0), (size,))
        runs = {name: partial(timed, kernel, values, calls) for name, kernel in KERNELS.items()}
        interleaved(runs, 1)
        times = interleaved(runs, 11)
        row(
            f"Five percentiles of {size:,} values, times faster",
            spread(ratios(times["sort"], times["select"]), 1),
        )
