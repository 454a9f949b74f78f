import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollscope import describe

LEVELS = (0, 0.1, 25, 50, 99, 99.9, 100)

DISTRIBUTIONS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "narrow": lambda rng, n: rng.normal(1000, 0.01, n),
    "heavy tails": lambda rng, n: rng.standard_cauchy(n),
    "many scales": lambda rng, n: rng.choice([-1, 1], n) * 10.0 ** rng.uniform(-30, 30, n),
    "ties": lambda rng, n: rng.integers(-2, 3, n) * 1.0,
    "constant": lambda rng, n: np.full(n, 0.1),
    "zeros of both signs": lambda rng, n: rng.choice([-0.0, 0.0, 1.0], n),
    "tiny": lambda rng, n: rng.normal(size=n) * 1e-30,
    "huge": lambda rng, n: rng.uniform(-1, 1, n) * 3e38,
}


def assert_like_numpy(stats, values, levels=LEVELS):
    values = np.float64(values)
    finite = values[np.isfinite(values)]
    size = np.abs(finite).max()
    assert stats["x/nonfinite"] == values.size - finite.size
    assert stats["x/mean"].item() == pytest.approx(finite.mean(), rel=1e-6, abs=1e-6 * finite.std())
    assert stats["x/std"].item() == pytest.approx(finite.std(), rel=1e-4, abs=1e-12 * size)
    for level in levels:
        ends = [np.percentile(finite, level, method=method) for method in ("lower", "higher")]
        expected = pytest.approx(np.percentile(finite, level), rel=0, abs=3e-7 * np.abs(ends).max())
        assert stats[f"x/p{level}"].item() == expected


@pytest.mark.heavy
@pytest.mark.parametrize("size", [1, 2, 257, 8192])
def test_statistics_equal_numpy_in_float64(size):
    rng = np.random.default_rng(size)
    for draw in DISTRIBUTIONS.values():
        for _ in range(3):
            values, mask = np.float32(draw(rng, size)), rng.random(size) < rng.uniform(0.1, 1.5)
            values[1:][rng.random(size - 1) < 0.05] = rng.choice([np.nan, np.inf, -np.inf])
            mask[0] = True
            assert_like_numpy(describe({"x": values}, percentiles=LEVELS, mask=mask), values[mask])


def test_a_million_values_are_exact_too():
    for name in ("normal", "narrow", "ties"):
        values = np.float32(DISTRIBUTIONS[name](np.random.default_rng(0), 1_000_003))
        assert_like_numpy(describe({"x": values}, percentiles=LEVELS), values)


def test_rounding_does_not_build_up_over_many_values():
    values = np.tile(np.float32([0.1, 0.3]), 4_000_000)
    assert describe(values)["std"].item() == pytest.approx(np.float64(values[:2]).std(), rel=5e-6)


def test_the_spread_is_right_at_every_magnitude():
    signs = np.tile([1.0, -1.0], 4096)
    for size in 10.0 ** np.arange(-35, 39):
        assert describe({"x": np.float32(signs * size)})["x/std"].item() == pytest.approx(
            size, rel=1e-5, abs=0
        )


def test_large_host_integers_do_not_wrap():
    assert describe(np.array([3_000_000_000, 5_000_000_000]))["mean"].item() == pytest.approx(4e9)


def test_it_works_inside_a_loss():
    _, stats = jax.grad(lambda w: (w.sum(), describe(w, percentiles=[50])), has_aux=True)(jnp.arange(4.0))
    assert stats["p50"] == 1.5


def test_one_nan_does_not_hide_the_rest():
    stats = describe({"x": jnp.array([1, 2, jnp.nan, jnp.inf])})
    assert (stats["x/mean"], stats["x/nonfinite"]) == (1.5, 2)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.int16])
def test_low_precision_does_not_overflow(dtype):
    stats = describe({"x": jnp.array([300, -300] * 500, dtype)}, percentiles=[50])
    assert (stats["x/mean"], stats["x/std"], stats["x/p50"]) == (0, 300, 0)


def test_float64_is_kept_when_x64_is_on():
    values = 1e300 * (1 + np.random.default_rng(0).random(1001) * 1e-9)
    with jax.enable_x64():
        stats = describe({"x": values}, percentiles=[50])
    assert stats["x/p50"].item() == np.median(values)
    assert stats["x/std"].item() == pytest.approx((values / 1e300).std() * 1e300, rel=1e-6)


def test_any_nesting_becomes_a_path_and_booleans_a_share():
    @dataclasses.dataclass
    class Plain:
        speed: float

    class Pair(NamedTuple):
        left: object
        right: object

    stats = describe({"a": [Plain(2.0), {3: np.array([True, False, False, False])}], "b": Pair(1, None)})
    means = {key: value.item() for key, value in stats.items() if not key.endswith(("std", "nonfinite"))}
    assert means == {"a/0/speed/mean": 2, "a/1/3": 0.25, "b/left/mean": 1}


def test_a_mask_lines_up_with_the_leading_axes():
    values = np.arange(12.0).reshape(2, 2, 3)
    assert describe(values, mask=np.array([[True, False], [False, False]]))["mean"] == 1
    with pytest.raises(ValueError, match=r"\(3,\) does not fit"):
        describe({"x": values}, mask=np.ones(3, bool))


@pytest.mark.heavy
def test_no_values_give_no_statistics():
    assert describe({"x": jnp.array([jnp.nan]), "y": jnp.zeros(0)}, percentiles=[50]) == {"x/nonfinite": 1}
    assert np.isnan(jax.jit(lambda x: describe(x, mask=x > 1))(jnp.zeros(2))["mean"])


def test_it_works_under_jit_and_vmap():
    rows = np.float32(np.random.default_rng(0).normal(size=(3, 50)))
    stats = jax.jit(jax.vmap(lambda row: describe({"x": row}, percentiles=[25])))(rows)
    np.testing.assert_allclose(stats["x/p25"], np.percentile(rows, 25, axis=1), rtol=1e-6)


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"x": 1.0}, {"percentiles": [101]}, "from 0 to 100, not 101"),
        ({"x": 1.0}, {"percentiles": [float("nan")]}, "from 0 to 100"),
        ({"x": 1.0}, {"percentiles": 50}, "sequence"),
        ({"x": "text"}, {}, "'x' must be an array"),
        ({"x": 1j}, {}, "real numbers"),
        ({"a/b": 1.0, "a": {"b": 2.0}}, {}, "both named 'a/b'"),
    ],
)
def test_bad_input_is_named(tree, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        describe(tree, **options)
