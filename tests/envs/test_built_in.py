import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollscope.envs import Env, make

KEY = jax.random.key(0)


@pytest.mark.parametrize(("name", "theirs"), [("cartpole", "CartPole-v1"), ("pendulum", "Pendulum-v1")])
def test_each_step_equals_gymnasiums(name, theirs):
    env, oracle = make(name), gymnasium.make(theirs)
    assert env.max_steps == oracle.spec.max_episode_steps
    step, ends = jax.jit(env.step), 0
    oracle.reset(seed=0)
    oracle.action_space.seed(0)
    for _ in range(600):
        action = oracle.action_space.sample() * (
            1.5 if name == "pendulum" else 1
        )  # past the torque limit too
        ours = step(KEY, jnp.float32(np.array(oracle.unwrapped.state)), action)
        obs, reward, terminated, truncated, _ = oracle.step(action)
        np.testing.assert_allclose(ours.obs, obs, atol=2e-5)
        assert (ours.reward, ours.terminated) == (pytest.approx(reward, abs=1e-4), terminated)
        if terminated or truncated:
            oracle.reset()
            ends += 1
    assert ends >= 3

    firsts = jax.vmap(env.reset)(jax.random.split(KEY, 2000))[1]
    their_firsts = np.array([oracle.reset()[0] for _ in range(2000)])
    np.testing.assert_allclose(firsts.std(axis=0), their_firsts.std(axis=0), rtol=0.06)


@pytest.mark.parametrize("name", ["cartpole", "pendulum"])
def test_frames_show_the_state(name):
    env = make(name)
    state = env.reset(KEY)[0]
    frame = env.render(state)
    assert (frame.dtype, frame.shape[2]) == (np.uint8, 3)
    assert (frame != env.render(state + 0.2)).any()


def test_the_batch_resets_at_the_time_limit_and_keeps_the_final_observation():
    envs = make("pendulum").vectorized(2, seed=0)
    state, _ = envs.reset(KEY)
    _, outcome = jax.lax.scan(
        lambda state, key: envs.step(key, state, jnp.zeros((2, 1))), state, jax.random.split(KEY, 401)
    )
    assert np.flatnonzero(outcome.truncated[:, 0]).tolist() == [199, 399]
    assert ((outcome.obs != outcome.final_obs).any(axis=-1) == outcome.truncated).all()


def test_an_env_may_name_itself_in_its_constructor():
    class Maze(Env):
        def __init__(self, size=None):
            if size:
                self.name = f"maze-{size}"

    assert (Maze().name, Maze(5).name) == ("Maze", "maze-5")


def test_an_unknown_env_lists_the_choices():
    with pytest.raises(ValueError, match=r"Unknown env 'cartpol'.*cartpole, pendulum, brax:<name>"):
        make("cartpol")
