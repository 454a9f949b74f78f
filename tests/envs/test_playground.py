import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollscope.core.errors import InputError
from rollscope.envs import make
from tests.envs.adapters import (
    assert_draws,
    assert_life_cycle,
    needs_opengl,
    run_example,
    series,
)

playground = pytest.importorskip("mujoco_playground")

# Only the dm_control tasks come with their models: the others download theirs.
TASK = "CartpoleBalance"


def load():
    return playground.registry.load(TASK, config_overrides={"impl": "jax"})


def test_returns_agree_with_playgrounds_count():
    limits = {"episode_length": 12, "action_repeat": 3}
    ours = make(f"playground:{TASK}", **limits).vectorized(3, 0)
    theirs = playground.wrapper.wrap_for_brax_training(load(), **limits)
    key = jax.random.key(0)
    state, obs = jax.jit(ours.reset)(key)
    # Its wrapper splits each key, so put it in the same first states.
    their_state = jax.jit(theirs.reset)(jax.random.split(jax.random.PRNGKey(0), 3))
    their_state = their_state.replace(data=state.envs.data, obs=obs)

    step, their_step, returns = jax.jit(ours.step), jax.jit(theirs.step), 0
    for action in np.random.default_rng(0).uniform(-1, 1, (4, 3, 1)).astype(np.float32):
        state, outcome = step(key, state, jnp.asarray(action))
        their_state = their_step(their_state, action)
        returns += outcome.reward
        np.testing.assert_array_equal(outcome.truncated, their_state.info["truncation"] == 1)
    assert outcome.ended.all()
    assert len(set(returns.tolist())) == 3
    np.testing.assert_allclose(returns, their_state.info["episode_metrics"]["sum_reward"], rtol=1e-5)
    assert not np.allclose(outcome.final_obs, outcome.obs)


def test_evaluation_and_resume(tmp_path):
    records = assert_life_cycle(make("playground:PendulumSwingup", episode_length=8), tmp_path, video=False)
    assert (
        set(series(records, "episode/length/mean")) == set(series(records, "eval/episode/length/mean")) == {8}
    )
    assert set(series(records, "episode/truncated_rate")) == {1}


@needs_opengl
def test_it_draws():
    assert_draws(make(f"playground:{TASK}"))


def test_the_time_limit_is_the_tasks_own():
    env = make(f"playground:{TASK}", action_repeat=4)
    assert (env.name, env.max_steps, env.action_space.shape) == (f"playground:{TASK}", 250, (1,))


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("cartpole_balance", {}, "Did you mean CartpoleBalance"),
        (TASK, {"colour": 3}, "colour=3"),
        (TASK, {"episode_length": 0}, "`episode_length` must be a whole number"),
    ],
)
def test_bad_input_is_named(task, options, message):
    with pytest.raises(InputError, match=message):
        make(f"playground:{task}", **options)


def test_its_training_wrappers_are_refused():
    with pytest.raises(InputError, match="leave out its BraxAutoResetWrapper"):
        make("playground:own", env=playground.wrapper.wrap_for_brax_training(load()))


def test_the_example(tmp_path):
    assert 0 < run_example("playground_cartpole.py", tmp_path, 8192) <= 200
