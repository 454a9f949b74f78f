import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollscope import PPOConfig, Trainer
from rollscope.core.errors import InputError
from rollscope.envs import Discrete, make
from tests.envs.adapters import (
    SMALL,
    assert_life_cycle,
    assert_same_episodes,
    play,
    run_example,
    series,
    train,
)

jaxmarl = pytest.importorskip("jaxmarl")
LogWrapper = pytest.importorskip("jaxmarl.wrappers.baselines").LogWrapper


def test_each_agents_return_agrees_with_jaxmarls_count():
    env = make("jaxmarl:MPE_simple_push_v3", max_steps=9)
    counter = LogWrapper(jaxmarl.make("MPE_simple_push_v3", max_steps=9))
    counted = train(make("jaxmarl:counted", env=counter), 4, episode_metrics={"*": "last"})
    plain = train(env, 4)
    assert env.agents == ("adversary_0", "agent_0")
    for agent in env.agents:
        assert_same_episodes(plain, f"return/{agent}", f"returned_episode_returns/{agent}", counted)
    assert_same_episodes(plain, "length", "returned_episode_lengths/agent_0", counted)
    by_agent = [series(plain, f"episode/return/{agent}/mean") for agent in env.agents]
    assert series(plain, "episode/return/mean") == pytest.approx(sum(by_agent), abs=1e-4)
    assert not any("episode/truncated_rate" in record.scalars for record in plain)


def test_the_fallen_keep_the_teams_reward_and_masks_hold_in_smax():
    counter = LogWrapper(jaxmarl.make("HeuristicEnemySMAX", num_allies=2, num_enemies=2))
    env = make("jaxmarl:counted", env=counter)
    records = train(env, 12, level="episodes,losses", episode_metrics={"*": "last"})
    assert series(records, "episode/return/max").max() > 0
    for agent in env.agents:
        assert_same_episodes(records, f"return/{agent}", f"returned_episode_returns/{agent}")
    assert all(np.isfinite(list(record.scalars.values())).all() for record in records)


def test_a_mask_that_does_not_fit_the_actions_is_not_used():
    records = train(make("jaxmarl:jaxnav", num_agents=2, act_type="Discrete"), 1, level="actor_extra")
    assert series(records, "policy/entropy/mean") == pytest.approx([np.log(15)], abs=0.01)


def test_the_policy_takes_only_its_agents_actions():
    env = make("jaxmarl:MPE_simple_speaker_listener_v4")
    assert (env.agents, env.action_space) == (("speaker_0", "listener_0"), Discrete(5))
    policy = Trainer(env, PPOConfig(total_steps=64, **SMALL), loggers=[]).fit().policy
    obs, _ = play(env, lambda key, obs: jnp.zeros((200, 2), int), 1, num_envs=200)
    action, _ = jax.jit(policy.act)(obs, key=jax.random.key(0))
    assert (set(action[:, 0].tolist()), set(action[:, 1].tolist())) == ({0, 1, 2}, {0, 1, 2, 3, 4})
    assert not obs["view"][:, 0, 3:].any()  # the speaker sees three numbers, and the listener eleven


@pytest.mark.parametrize(
    ("task", "masked"),
    [
        ("hanabi", True),
        ("overcooked", False),
        ("coin_game", False),
        ("switch_riddle", False),
        ("jaxnav", False),
    ],
)
def test_other_families_fit_a_scan(task, masked):
    env = make(f"jaxmarl:{task}")
    envs, key, space = env.vectorized(2, 0), jax.random.key(0), env.action_space
    action = jnp.zeros(envs.batch_shape + getattr(space, "shape", ()), int if hasattr(space, "n") else float)
    state, obs = jax.eval_shape(envs.reset, key)
    next_state, outcome = jax.eval_shape(envs.step, key, state, action)
    assert (next_state, outcome.obs, outcome.reward.shape) == (state, obs, envs.batch_shape)
    assert ("action_mask" in obs) == masked


def test_evaluation_video_and_resume(tmp_path):
    env = make("jaxmarl:MPE_simple_spread_v3", action_type="Continuous")
    records = assert_life_cycle(env, tmp_path)
    assert series(records, "eval/episode/return/agent_2/mean")[0] < 0


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("simple_spread", {}, "Did you mean MPE_simple_spread_v3"),
        ("hanabi", {"colour": 3}, "colour=3"),
        ("MPE_simple_world_comm_v3", {}, r"leadadversary_0 has Box\(9,\), adversary_0 has Box\(5,\)"),
        ("storm_2p", {}, "one observation array for each agent"),
        ("own", {"env": "hanabi"}, "needs `reset`"),
    ],
)
def test_bad_input_is_named(task, options, message):
    with pytest.raises(InputError, match=message):
        make(f"jaxmarl:{task}", **options)


def test_the_example(tmp_path):
    assert -100 < run_example("jaxmarl_spread.py", tmp_path, 2048) < 0
