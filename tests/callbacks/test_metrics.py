"""Each flag's keys, against NumPy and against known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from rollscope import ALL, NONE, Level, MetricsCallback, Minibatch, Monitor, Reporter, Rollout
from rollscope.loggers import MemoryLogger
from tests.helpers import one_env, reports, scalars

pytestmark = pytest.mark.filterwarnings("ignore:Not logged")


def minibatches(*steps, **shared):
    return [{"rollout": one_env([0])}] + [{"minibatch": Minibatch(**step, **shared)} for step in steps]


@pytest.mark.heavy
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


@pytest.mark.heavy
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


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("frame", "kept"), [((64, 64, 3), 21), ((300, 300), 2), ((70_000,), 3), ((9, 9), 64)]
)
def test_large_observations_are_thinned_in_whole_frames_from_first_to_last(frame, kept):
    pixels = np.arange(np.prod(frame)).reshape(frame) % 2 * 100
    frames = np.uint8(np.arange(64).reshape(8, 8, *[1] * len(frame)) + pixels)
    callback = MetricsCallback("rollout_obs", percentiles=(0, 100), histograms=True)
    rollout = Rollout(np.ones((8, 8)), np.zeros((8, 8), bool), obs=frames)
    whole, masked = reports(callback, rollout) + reports(
        callback, rollout.replace(valid=np.arange(64).reshape(8, 8) < 63)
    )
    assert sum(whole.histograms["rollout_batch/obs"].counts) == kept * pixels.size
    assert [whole.scalars[f"rollout_batch/obs/{key}"] for key in ("p0", "p100")] == [0, 163]
    assert whole.scalars["rollout_batch/obs/mean"] == pytest.approx(frames.mean(), abs=0.7)
    assert sum(masked.histograms["rollout_batch/obs"].counts) == (kept - 1) * pixels.size


def test_a_random_key_among_the_metrics_is_skipped():
    metrics = {"key": jax.random.split(jax.random.key(0), (2, 1)), "x": np.ones((2, 1))}
    rollout = one_env([1, 1], [1]).replace(env_metrics=metrics, net_metrics=metrics)
    found = scalars(MetricsCallback(ALL), rollout)
    assert (found["env/x/mean"], found["episode/x/mean"], found["net/x/mean"]) == (1, 1, 1)
    assert not [key for key in found if "key" in key]


@pytest.mark.heavy
@pytest.mark.parametrize("size", [1e-30, 1e20, 2e38])
@pytest.mark.parametrize("length", [3, 70_001])
def test_norms_are_right_at_every_magnitude(size, length):
    grad = np.float32([size, size / 2] + [size * 1e-20] * (length - 2))
    (record,) = reports(
        "grad_norm,layers,health", {"minibatch": Minibatch(grads={"w": grad}), "params": {"w": grad}}
    )
    for key in ("grad_norm/mean", "layers/w/grad_norm", "layers/w/weight_norm"):
        assert record.scalars[key] == pytest.approx(size * 1.25**0.5, rel=1e-6, abs=0)
    assert [alarm.name for alarm in record.alarms] == ["exploding_gradients"] * (size > 1)


@pytest.mark.heavy
def test_complex_parameters_count_by_their_magnitude():
    def record_of(value):
        tree = {"a": np.ones(3, "float32"), "c": np.complex64([value])}
        return reports("grad_norm,weights,health", {"minibatch": Minibatch(grads=tree), "params": tree})[0]

    sound, broken = record_of(3 + 4j), record_of(np.nan + 100j)
    assert (sound.scalars["grad_norm/mean"], sound.scalars["weights/mean"]) == pytest.approx((28**0.5, 2))
    assert (sound.alarms, broken.scalars["grad_norm/nonfinite"]) == ([], 1)
    assert "the gradient of c." in broken.alarms[0].message


@pytest.mark.heavy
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


def operations(callbacks, only=("rollout", "minibatch", "params", "activations")):
    monitor = Monitor(callbacks)
    vector = np.ones(4, "float32")
    fields = dict.fromkeys(("log_prob", "value", "value_target", "net_metrics"), vector)
    fields |= {"obs": np.ones((4, 3), "float32"), "env_metrics": {"a": vector, "b": vector}}
    rollout = one_env(vector, [1], task_id=[0] * 4, **fields)
    minibatch = Minibatch({"actor": 1.0}, vector, grads={"w": vector}, learning_rate=0.1)
    signals = {"rollout": rollout, "minibatch": minibatch, "params": {"w": vector}}
    signals = {**signals, "activations": {"trunk": np.ones((4, 3))}}
    signals = {place: signals[place] for place in only}
    state = jax.eval_shape(lambda: monitor.init(**signals))
    update = jax.jit(lambda state, signals: monitor.drain(monitor.observe(state, **signals)))
    return update.lower(state, signals).as_text().count("stablehlo.")


@pytest.mark.heavy
def test_a_flag_that_is_off_adds_no_operation():
    bare = operations([])
    assert operations([MetricsCallback(NONE, percentiles=[50], histograms=True)]) == bare
    for flag in ALL & ~Level.THROUGHPUT:
        assert operations([MetricsCallback(flag)]) > bare, flag
    # With the flags that read it off, a signal might as well not be there.
    rest = MetricsCallback(ALL & ~(Level.WEIGHTS | Level.LAYERS | Level.HEALTH))
    assert operations([rest]) == operations([rest], only=("rollout", "minibatch"))


@pytest.mark.heavy
def test_a_key_filter_drops_keys():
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


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flag", "patterns"),
    [
        (Level.LAYERS, ["layers/*"]),
        (Level.EPISODES, ["episode/*", "tasks/*"]),
        (Level.LOSSES, ["losses/actor*", "learning_rate"]),
        (Level.CRITIC_EXTRA, ["critic/*", "losses/predicted_value*"]),
        (Level.WEIGHTS, ["weights*"]),
        (Level.ROLLOUT_OBS, ["rollout_batch/obs*"]),
    ],
)
def test_a_flag_whose_keys_are_all_filtered_out_costs_as_much_as_if_it_were_off(flag, patterns):
    def cost(level, exclude=()):
        return operations([MetricsCallback(level, percentiles=[50], histograms=True, exclude=exclude)])

    assert cost(ALL, patterns) == cost(ALL & ~flag) < cost(ALL)


@pytest.mark.heavy
def test_a_filtered_percentile_task_or_rank_costs_nothing():
    assert operations([MetricsCallback(ALL, percentiles=[50], exclude="*/p50")]) == operations(
        [MetricsCallback(ALL)]
    )
    for pattern in ("tasks/*", "*/effective_rank"):
        assert operations([MetricsCallback(ALL, exclude=pattern)]) < operations([MetricsCallback(ALL)]) - 30


@pytest.mark.heavy
def test_a_filter_changes_no_value_that_is_left():
    rng = np.random.default_rng(0)
    a, b, value, target = np.float32(rng.normal(size=(4, 6)))
    rollout = one_env(a, [2, 5], env_metrics={"a": a, "b": b}, value=value, value_target=target)
    signals = {
        "rollout": rollout,
        "minibatch": Minibatch(grads={"w": a}, updates={"w": b}),
        "params": {"w": value},
    }
    whole = scalars(MetricsCallback(ALL, episode_window=4), signals)
    kept = ["episode/b/mean", "episode/count", "critic/explained_variance", "layers/w/update_ratio"]
    found = scalars(MetricsCallback(ALL, episode_window=4, include=kept), signals)
    assert found == pytest.approx({key: whole[key] for key in kept})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "wieghts"}, "Choose from"),
        ({"level": 3}, "must be a Level"),
        ({"percentiles": [-1]}, "from 0 to 100"),
        ({"report_every": 0}, "report_every"),
        ({"report_every": "often"}, 'a whole number or "auto"'),
        ({"episode_metrics": {"x": "median"}}, "sum, mean, max, min, last"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        MetricsCallback(**options)


def test_mismatched_values_and_targets_are_named():
    with pytest.raises(ValueError, match="must match in structure and shape"):
        scalars("critic_extra", {"minibatch": Minibatch(value=jnp.ones(4), value_target=jnp.ones(3))})


def test_each_optimiser_may_have_a_learning_rate_of_its_own():
    minibatch = Minibatch(learning_rate={"actor": 0.5, "critic": 0.25})
    assert scalars("losses", {"minibatch": minibatch}) == {
        "learning_rate/actor": 0.5,
        "learning_rate/critic": 0.25,
    }
