"""Each flag's keys, against NumPy and against known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from rollscope import ALL, NONE, Level, MetricsCallback, Minibatch, Monitor, Reporter, Rollout
from rollscope.loggers import MemoryLogger
from tests.helpers import one_env, scalars

pytestmark = pytest.mark.filterwarnings("ignore:Not logged")


def minibatches(*steps, **shared):
    return [{"rollout": one_env([0])}] + [{"minibatch": Minibatch(**step, **shared)} for step in steps]


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_explained_variance_does_not_broadcast(shape):
    values, targets = np.reshape([0.5, 1, 1.5, 2], shape), np.array([1.0, 2, 3, 4])
    rollout = one_env([0] * 4, value=values, value_target=targets)
    found = scalars(
        "critic_extra", {"rollout": rollout, "minibatch": Minibatch(value=values, value_target=targets)}
    )
    assert found["critic/explained_variance"] == pytest.approx(0.75)
    assert found["critic/bias"] == -1.25
    assert found["losses/critic_R^2/mean"] == pytest.approx(1 - 1.875 / 1.25)


def test_constant_targets_leave_out_what_would_divide_by_their_variance():
    values, targets = np.arange(7.0), np.full(7, 0.1)
    rollout = one_env([0] * 7, value=values, value_target=targets)
    found = scalars(
        "critic_extra", {"rollout": rollout, "minibatch": Minibatch(value=values, value_target=targets)}
    )
    assert not [key for key in found if "explained" in key or "R^2" in key]


def test_every_minibatch_counts():
    from scipy.optimize import brentq

    log_ratios = [0.0] + [brentq(lambda x, kl=kl: np.expm1(x) - x - kl, 0, 1) for kl in (0.01, 0.09, 0.02)]
    steps = [{"log_ratio": np.full(3, x), "losses": {"actor": x}, "learning_rate": x} for x in log_ratios]
    found = scalars(MetricsCallback("losses,actor_extra", percentiles=[50]), minibatches(*steps))
    assert (found["policy/approx_kl/mean"], found["policy/approx_kl/max"]) == pytest.approx((0.03, 0.09))
    assert found["losses/actor/p50"] == pytest.approx(np.median(log_ratios))
    assert found["learning_rate"] == pytest.approx(log_ratios[-1])
    assert found["policy/first_ratio_error"] == 0


def test_kl_is_neither_negative_nor_noisy():
    found = scalars("actor_extra", minibatches({"log_ratio": np.log([0.5, 1, 1.1, 2])}, clip_range=0.2))
    assert found["policy/approx_kl/mean"] == pytest.approx(0.126172, abs=1e-6)
    assert found["losses/clipping_fraction/mean"] == 0.5
    assert found["policy/first_ratio_error"] == pytest.approx(1)
    tiny = scalars("actor_extra", minibatches({"log_ratio": np.float32([1e-4])}))
    assert tiny["policy/approx_kl/mean"] == pytest.approx(5e-9, rel=1e-4, abs=0)


def test_the_first_minibatch_is_found_when_the_rollout_is_observed_last():
    update = [{"minibatch": Minibatch(log_ratio=np.float32([x]))} for x in (0.1, 0.9)] + [one_env([0])]
    assert scalars("actor_extra", update * 2)["policy/first_ratio_error"] == pytest.approx(np.expm1(0.1))


def test_invalid_steps_count_nowhere():
    junk, valid = [1, np.nan, 3], [True, False, True]
    rollout = one_env(junk, [1], [1], valid=valid, obs=junk, log_prob=junk, env_metrics={"x": junk})
    minibatch = Minibatch(
        log_ratio=np.float32([0, np.nan, 0]), entropy=np.float32(junk), valid=np.array(valid)
    )
    found = scalars(MetricsCallback(ALL), {"rollout": rollout, "minibatch": minibatch})
    for key in ("rollout_batch/reward", "rollout_batch/obs", "loglikelihood", "env/x", "policy/entropy"):
        assert found[f"{key}/mean"] == 2
    assert found["rollout_batch/done_rate"] == found["episode/count"] == found["policy/approx_kl/max"] == 0
    assert not [key for key in found if key.endswith("nonfinite")]


def test_rates_and_the_unknown_truncation_rate():
    found = scalars("rollout_stats", one_env([1, 1, 1, 1], [0, 1], [1, 2]))
    assert (found["rollout_batch/done_rate"], found["rollout_batch/truncation_rate"]) == (0.75, 0.25)
    assert "rollout_batch/truncation_rate" not in scalars("rollout_stats", one_env([1], [0]))


def test_images_are_thinned_in_whole_frames():
    frames = np.random.default_rng(0).integers(0, 256, (8, 8, 64, 64, 3), np.uint8)
    found = scalars("rollout_obs", Rollout(np.ones((8, 8)), np.zeros((8, 8), bool), obs=frames))
    assert found["rollout_batch/obs/mean"] == pytest.approx(frames.mean(), rel=0.01)


def test_weights_pool_trainable_arrays_only():
    network = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    params = nnx.state(network, nnx.Param)
    pooled = np.concatenate([np.float64(leaf).ravel() for leaf in jax.tree.leaves(params)])
    linen = {"params": nnx.to_pure_dict(params), "batch_stats": {"mean": np.ones(9)}}
    for form in (network, nnx.state(network), linen, {"actor": linen}):
        found = scalars("weights", {"params": form})
        assert found == pytest.approx({"weights/mean": pooled.mean(), "weights/std": pooled.std()})


def test_a_network_without_parameters_gives_one_warning():
    with pytest.warns(UserWarning, match="no parameters") as warned:
        assert scalars("weights", {"params": nnx.Sequential()}) == {}
    assert len(warned) == 1


def test_norms_of_gradients_updates_and_layers():
    params = {"a": np.float32([3, 4]), "b": np.float32([[0, 0]]), "big": np.ones(40_000, "float32")}
    steps = [
        {"grads": {"a": np.float32([x, 0]), "b": np.float32([[0, 2 * x]]), "big": 0 * params["big"]}}
        for x in (1, 3)
    ]
    updates = jax.tree.map(lambda leaf: 0.1 * leaf, params)
    found = scalars("grad_norm,layers", [*minibatches(*steps, updates=updates), {"params": params}])
    expected = {
        "grad_norm/mean": 2 * 5**0.5,
        "layers/a/grad_norm": 2,
        "layers/b/grad_norm": 4,
        "layers/a/weight_norm": 5,
        "layers/big/weight_norm": 200,
        "layers/a/update_norm": 0.5,
        "layers/a/update_ratio": 0.1,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert "layers/b/update_ratio" not in found


def operations(callbacks, only=("rollout", "minibatch", "params")):
    monitor = Monitor(callbacks)
    vector = np.ones(4, "float32")
    rollout = one_env(
        vector, [1], **dict.fromkeys(("obs", "log_prob", "value", "env_metrics", "net_metrics"), vector)
    )
    minibatch = Minibatch({"actor": 1.0}, vector, grads={"w": vector})
    signals = {"rollout": rollout, "minibatch": minibatch, "params": {"w": vector}}
    signals = {place: signals[place] for place in only}
    state = jax.eval_shape(lambda: monitor.init(**signals))
    update = jax.jit(lambda state, signals: monitor.drain(monitor.observe(state, **signals)))
    return update.lower(state, signals).as_text().count("stablehlo.")


def test_a_flag_that_is_off_adds_no_operation():
    bare = operations([])
    assert operations([MetricsCallback(NONE, percentiles=[50], histograms=True)]) == bare
    for flag in ALL & ~Level.THROUGHPUT:
        assert operations([MetricsCallback(flag)]) > bare, flag
    # With the flags that read it off, a signal might as well not be there.
    rest = MetricsCallback(ALL & ~(Level.WEIGHTS | Level.LAYERS | Level.HEALTH))
    assert operations([rest]) == operations([rest], only=("rollout", "minibatch"))


def test_a_key_filter_drops_keys_and_their_work():
    rollout = one_env([1, 2], [1], action=[0, 1])
    callback = MetricsCallback(
        ALL, percentiles=[50], include=["rollout_batch/*"], exclude=["*/std", "*/action/*"]
    )
    assert set(scalars(callback, rollout)) == {
        f"rollout_batch/{key}" for key in ("reward/mean", "reward/p50", "done_rate")
    }
    memory = MemoryLogger()
    monitor = Monitor([MetricsCallback("throughput", exclude="*/logging_seconds")])
    with Reporter(monitor, [memory]) as reporter:
        reporter.report(monitor.drain(monitor.init())[1])
    assert set(memory.records[0].scalars) == {"throughput/compile_seconds"}
    assert operations([MetricsCallback("rollout_obs", exclude="*")]) == operations([])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "wieghts"}, "Choose from"),
        ({"level": 3}, "must be a Level"),
        ({"percentiles": [-1]}, "from 0 to 100"),
        ({"report_every": 0}, "report_every"),
        ({"episode_metrics": {"x": "median"}}, "sum, mean, max, min, last"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        MetricsCallback(**options)


def test_mismatched_values_and_targets_are_named():
    with pytest.raises(ValueError, match="must match in structure and shape"):
        scalars("critic_extra", {"minibatch": Minibatch(value=jnp.ones(4), value_target=jnp.ones(3))})
