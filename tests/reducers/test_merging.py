"""Whatever way the data is split, the merged result is that of all of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollscope import MetricsCallback, Rollout
from rollscope.reducers.counter import Counter
from rollscope.reducers.kernels import keys_of
from rollscope.reducers.moments import Moments, moments_by_group
from rollscope.reducers.percentiles import percentiles_of
from rollscope.reducers.stores import MOST_VALUES, Store
from tests.helpers import reports
from tests.reducers.test_describe import DISTRIBUTIONS

SIZE = 500
LEVELS = (0, 1, 25, 50, 75, 99, 100)
reduce, merge = jax.jit(Moments.of), jax.jit(Moments.merge)


@pytest.mark.heavy
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(sorted(DISTRIBUTIONS)),
    st.integers(0, 2**32 - 1),
    st.lists(st.integers(0, SIZE), max_size=8),
)
def test_moments_under_any_split_and_order(name, seed, cuts):
    rng = np.random.default_rng(seed)
    values = np.float32(DISTRIBUTIONS[name](rng, SIZE))
    values[rng.random(SIZE) < 0.02] = np.nan
    part_of = np.searchsorted(sorted(cuts), np.arange(SIZE))
    parts = [reduce(values, part_of == part) for part in range(len(cuts) + 1)]
    while len(parts) > 1:
        parts.append(merge(parts.pop(rng.integers(len(parts))), parts.pop(rng.integers(len(parts)))))

    (merged,), finite = parts, np.float64(values[np.isfinite(values)])
    assert (merged.count.exact(), merged.nonfinite.exact()) == (finite.size, SIZE - finite.size)
    assert (merged.min, merged.max) == (finite.min(), finite.max())
    assert merged.mean.item() == pytest.approx(finite.mean(), rel=1e-6, abs=1e-6 * finite.std())
    assert merged.std.item() == pytest.approx(finite.std(), rel=2e-3 if name == "narrow" else 1e-5, abs=1e-45)


def test_counts_neither_wrap_nor_round():
    total = Counter.of(2**32 - 3) + Counter.of(jnp.uint32(2**31 + 5)) + Counter.of(2**40)
    assert total.exact() == 2**32 - 3 + 2**31 + 5 + 2**40


def test_moments_by_group_equal_numpy():
    rng = np.random.default_rng(0)
    values, ids, mask = np.float32(rng.normal(1000, 1, 400)), rng.integers(-1, 6, 400), rng.random(400) < 0.7
    moments = moments_by_group(np.where(mask, values, np.nan), ids, mask, num_groups=4)
    for group in range(4):
        own = np.float64(values[mask & (ids == group)])
        assert moments.count.exact()[group] == own.size
        found = [field[group] for field in (moments.mean, moments.std, moments.min, moments.max)]
        np.testing.assert_allclose(found, [own.mean(), own.std(), own.min(), own.max()], rtol=1e-5)


def report_of(rewards, valid=None):
    rollouts = [
        Rollout(reward, np.zeros(reward.shape, bool), valid=None if valid is None else valid[index])
        for index, reward in enumerate(np.float32(rewards))
    ]
    return reports(MetricsCallback("rollout_stats", percentiles=LEVELS, histograms=True), rollouts)[0]


@pytest.mark.heavy
@pytest.mark.parametrize(("shape", "share"), [((1, 300, 200), 1), ((7, 16, 16), 1), ((30, 64, 128), 0.01)])
def test_percentiles_are_exact_for_one_update_and_while_the_values_fit(shape, share):
    rng = np.random.default_rng(0)
    rewards, valid = np.float32(rng.normal(1000, 5, shape)), rng.random(shape) < share
    record = report_of(rewards, valid if share < 1 else None)
    found = [record.scalars[f"rollout_batch/reward/p{level}"] for level in LEVELS]
    np.testing.assert_allclose(found, np.percentile(np.float64(rewards[valid]), LEVELS), rtol=2e-7)
    histogram = record.histograms["rollout_batch/reward"]
    expected = np.histogram(rewards[valid], histogram.edges)[0]
    assert sum(histogram.counts) == valid.sum()
    assert np.abs(histogram.counts - expected).max() <= 2  # a value within rounding of an edge


def test_over_many_updates_percentiles_are_within_one_rank_point():
    rng = np.random.default_rng(0)
    drift = np.linspace(0, 30, 60)[:, None, None] + np.arange(128) % 2 * 9  # in time, and by env
    rewards = np.float32(rng.normal(1000, 5, (60, 64, 128)) + drift)
    record = report_of(rewards)
    for level in LEVELS:
        rank = 100 * (rewards <= record.scalars[f"rollout_batch/reward/p{level}"]).mean()
        assert abs(rank - level) < 1
    assert record.scalars["rollout_batch/reward/p0"] == rewards.min()
    assert record.scalars["rollout_batch/reward/std"] == pytest.approx(np.float64(rewards).std(), rel=1e-4)
    assert sum(record.histograms["rollout_batch/reward"].counts) == rewards.size


def test_no_histogram_ends_the_run():
    cases = [
        ([1, 2, np.nan, np.nan], 2),
        ([np.nan] * 4, None),
        ([1e8] * 4, 4),
        ([-1e28, 1e28, np.inf, np.inf], 2),
    ]
    rollouts = [
        Rollout(np.float32([values]), np.zeros((1, 4), bool), obs=np.zeros((1, 4, 0))) for values, _ in cases
    ]
    records = reports(MetricsCallback("rollout_stats,rollout_obs", histograms=True), *rollouts)
    for record, (_, binned) in zip(records, cases, strict=True):
        histogram = record.histograms.get("rollout_batch/reward")
        assert (histogram and sum(histogram.counts)) == binned
        assert "rollout_batch/obs" not in record.histograms


def offer(sample, values, mask=None):
    return sample.merge(Store.of([keys_of(values, mask)], masked=mask is not None))


def test_batches_of_any_size_and_mask_share_one_sample():
    rng = np.random.default_rng(0)
    add, median = jax.jit(offer), jax.jit(lambda sample: percentiles_of([sample.keys], (50,))[0, 0])
    sample = Store.of([keys_of(jnp.zeros((1, 1024)))], masked=False).with_capacity(MOST_VALUES)
    for _ in range(40):  # leaves values that the next report must not see
        sample = add(sample, np.full((1, 1024), -1e9, np.float32))
    sample, offered = sample.with_capacity(MOST_VALUES), np.zeros(0)
    for step in range(300):
        size, masked = ((1024, False), (100, False), (1024, True))[rng.integers(3)]
        values, mask = np.float32(rng.normal(step, 9, (1, size))), rng.random((1, size)) < 0.3
        sample = add(sample, values, mask if masked else None)
        offered = np.append(offered, values[mask] if masked else values)
        if step == 15:
            assert median(sample) == pytest.approx(np.median(offered), rel=2e-7)
    assert offered.size > 3 * sample.keys.shape[1]
    assert (offered <= median(sample)).mean() == pytest.approx(0.5, abs=0.01)


def test_seeds_may_fill_their_samples_unequally():
    rng = np.random.default_rng(0)
    values = np.float32(rng.normal(size=(3, 1, 4096)))
    masks = rng.random(values.shape) < np.array([0.01, 0.9, 0.3])[:, None, None]

    def quartile(values, mask):
        empty = Store.of([keys_of(values)], masked=True).with_capacity(MOST_VALUES)
        return percentiles_of([offer(empty, values, mask).keys], (25,))[0, 0]

    expected = [np.percentile(np.float64(own[mask]), 25) for own, mask in zip(values, masks, strict=True)]
    np.testing.assert_allclose(jax.jit(jax.vmap(quartile))(values, masks), expected, rtol=2e-7)
