import optax
import pytest

from rollscope import InputError, MetricsCallback, Trainer
from rollscope.callbacks import CheckpointCallback
from rollscope.envs import make
from tests.helpers import curves, tiny_config, train

OTHERS = {"max_grad_norm": 0.05, "gamma": 0.8, "gae_lambda": 0.5, "clip_range": 0.01, "entropy_weight": 0.1}
SWEEP = {
    "learning_rate": [1e-4, 3e-2],
    "critic_weight": [0.1],
    **{name: [value] for name, value in OTHERS.items()},
}


@pytest.mark.heavy
def test_each_run_of_a_sweep_logs_what_it_would_alone_and_resumes(tmp_path):
    def swept(updates, sweep=SWEEP, **options):
        config = tiny_config(updates, seed=3, seeds=2, learning_rate_schedule="constant")
        return train(MetricsCallback(), CheckpointCallback(tmp_path), config=config, sweep=sweep, **options)

    records = swept(2)[1]
    with pytest.raises(InputError, match=r"sweep was .*0.03.* and is now .*0.02"):
        swept(3, SWEEP | {"learning_rate": [1e-4, 2e-2]}, resume=tmp_path)
    result, later = swept(3, resume=tmp_path)
    settings = {"learning_rate": 3e-2, "critic_weight": 0.1, "learning_rate_schedule": "constant", **OTHERS}
    alone = curves(train(MetricsCallback(), config=tiny_config(seed=4, **settings))[1])
    own = [record for record in records + later if (record.group, record.seed) == ("learning_rate=0.03", 4)]
    assert curves(own) == pytest.approx(alone, rel=2e-3, abs=2e-6)
    rates = {key: value for key, value in result.scalars.items() if key.endswith("learning_rate")}
    assert rates == pytest.approx(
        {"learning_rate=0.0001/learning_rate": 1e-4, "learning_rate=0.03/learning_rate": 0.03}
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sweep": {"num_envs": [4, 8]}}, "'num_envs' cannot be swept.*learning_rate"),
        ({"sweep": {"gamma": [0.9, 2]}}, "gamma=2: input should be less than or equal to 1"),
        ({"sweep": {"gamma": [0.9, "0.90"]}}, "distinct values"),
        ({"sweep": {"gamma": []}}, "distinct values"),
        ({"sweep": ["gamma"]}, "must be a dict"),
        ({"sweep": {"learning_rate": [1, 2]}, "optimizer": optax.adam(1)}, "would change nothing"),
    ],
)
def test_a_bad_sweep_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        Trainer(make("cartpole"), **options)
