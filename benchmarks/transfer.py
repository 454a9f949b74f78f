"""Fetching a report as one packed array, beside a plain `device_get` of its leaves."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.measuring import interleaved, ratios, row, seconds, spread
from benchmarks.training import program_for
from benchmarks.workloads import SMALL, everything
from rollscope import Monitor
from rollscope.core.packet import Packet


def timed(fetch):
    return seconds(lambda: [fetch() for _ in range(100)])


if __name__ == "__main__":
    _, metrics = program_for(SMALL, Monitor([everything(report_every=2)])).init()
    report = jax.jit(type(metrics).report)(metrics)
    packed = jax.jit(lambda report: Packet.of(report, jnp.uint32(0)))
    plain = jax.jit(partial(jax.tree.map, jnp.copy))
    fetches = {
        "packed": partial(timed, lambda: list(jax.device_get(packed(report)).unpack())),
        "plain": partial(timed, lambda: jax.device_get(plain(report))),
    }
    interleaved(fetches, 1)
    times = interleaved(fetches, 11)
    row(
        f"A report of {len(jax.tree.leaves(report))} arrays as one packet, times faster",
        spread(ratios(times["plain"], times["packed"]), 1),
    )
