"""`watch` around the installed Stable-Baselines3 and SBX."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

pytest.importorskip("stable_baselines3")
pytest.importorskip("sbx")

import gymnasium as gym
import sbx
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rollscope import ALL, MetricsCallback
from rollscope.callbacks import HealthConfig
from rollscope.core.errors import InputError
from rollscope.integrations.sb3 import watch
from rollscope.integrations.shared.coverage import OFF_POLICY, SB3, SBX
from tests.integrations.support import Memory, assert_example_runs, assert_notice_is_true

pytestmark = [
    pytest.mark.filterwarnings("ignore:.* (cannot give|gives only part)"),
]
torch.set_num_threads(1)
ENVS, LENGTH = 2, 16
STEPS = ENVS * LENGTH


class Countdown(gym.Env):
    """Lasts 3 to 9 steps, of which the time limit allows 7. The reward is the step's number."""

    observation_space = gym.spaces.Box(0, 10, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.end = 0, self.np_random.integers(3, 10)
        return np.float32([0, self.end]), {}

    def step(self, action):
        self.time += 1
        info = {"body": {"height": 2.0}, "note": "text", "is_success": self.time == self.end}
        if self.time == 2:
            info["rare"] = 5
        return (
            np.float32([self.time, self.end]),
            float(self.time),
            self.time >= self.end,
            self.time >= 7,
            info,
        )


def small():
    return {"policy_kwargs": {"net_arch": [4]}, "seed": 0, "device": "cpu"}  # SAC changes what it is given


def envs_of(make):
    return DummyVecEnv([make] * ENVS)


def make_ppo(env, library=sb3):
    return library.PPO("MlpPolicy", env, n_steps=LENGTH, batch_size=16, n_epochs=2, ent_coef=0.1, **small())


def assert_episodes_are_the_monitors(memory, model):
    """Report by report, against the episodes that each env's `Monitor` holds."""
    returns, lengths = (model.env.env_method(f"get_episode_{what}") for what in ("rewards", "lengths"))
    returns, ends = np.concatenate(returns), np.concatenate([np.cumsum(own) * ENVS for own in lengths])
    records = memory.having("episode/count")
    for start, record in zip([0, *memory.steps("episode/count")], records, strict=False):
        new = returns[(ends > start) & (ends <= record.step)]
        assert record.scalars["episode/count"] == len(new)
        found = [record.scalars[f"episode/return/{name}"] for name in ("mean", "std", "min", "max")]
        assert found == pytest.approx([new.mean(), new.std(), new.min(), new.max()])
    assert records[-1].scalars["episode/total"] == len(returns) > 5


@pytest.fixture(scope="module", params=[sb3, sbx], ids=["sb3", "sbx"])
def run(request):
    memory, model = Memory(), make_ppo(VecNormalize(envs_of(lambda: Monitor(Countdown()))), request.param)
    eval_env = VecNormalize(envs_of(lambda: Monitor(Countdown())), training=False)
    evaluation = EvalCallback(eval_env, eval_freq=2 * LENGTH - 1, verbose=0)
    with pytest.warns(UserWarning, match="cannot give NETWORK_METRICS"):
        learn = watch(model.learn, [memory], ALL)
    assert learn(3 * STEPS, callback=evaluation) is model
    return SimpleNamespace(memory=memory, model=model, evaluation=evaluation, library=request.param)


def test_episodes_are_the_librarys_own(run):
    assert_episodes_are_the_monitors(run.memory, run.model)
    assert run.memory.steps("episode/count") == [STEPS, 2 * STEPS, 3 * STEPS]
    rates = zip(*map(run.memory.values, ["episode/truncated_rate", "episode/is_success/mean"]), strict=True)
    assert [truncated + succeeded for truncated, succeeded in rates] == pytest.approx([1, 1, 1])


def test_the_notice_is_true(run):
    assert_notice_is_true(SB3 if run.library is sb3 else SBX, run.memory)


def test_rewards_are_neither_normalised_nor_bootstrapped(run):
    monitors = run.model.env.venv.envs
    total = sum(sum(monitor.get_episode_rewards()) + sum(monitor.rewards) for monitor in monitors)
    assert max(run.memory.values("rollout_batch/truncation_rate")) > 0
    assert sum(run.memory.values("rollout_batch/reward/mean")) * STEPS == pytest.approx(total)


def test_the_last_update_is_reported_though_the_library_never_dumps_it(run):
    last, theirs = run.memory.records[-1], run.model.logger.name_to_value
    assert (last.step, run.memory.closed) == (3 * STEPS, True)
    assert last.scalars["losses/actor/mean"] == theirs["train/policy_gradient_loss"]
    kl = "train/approx_kl" if run.library is sb3 else "policy/approx_kl/mean"
    assert last.scalars[kl] == theirs["train/approx_kl"]
    assert last.scalars["policy/entropy/mean"] == -theirs["train/entropy_loss"]
    explained = theirs["train/explained_variance"]
    assert last.scalars["critic/explained_variance"] == pytest.approx(explained, abs=1e-4)
    assert run.memory.values("train/n_updates") == [2, 4, 6]
    policy = run.model.policy
    if run.library is sb3:
        arrays = [tensor.detach().numpy() for tensor in policy.parameters()]
    else:
        arrays = jax.tree.leaves([policy.actor_state.params, policy.vf_state.params])
    assert last.scalars["weights/std"] == pytest.approx(np.concatenate([*map(np.ravel, arrays)]).std())


def test_numbers_in_info_are_env_metrics_even_when_they_come_and_go(run):
    last = run.memory.records[-1].scalars
    assert (last["env/body/height/mean"], last["env/rare/mean"]) == (2, 5)
    assert last["env/is_success"] == last["rollout_batch/done_rate"] - last["rollout_batch/truncation_rate"]


def test_an_evaluation_arrives_at_its_step(run):
    assert run.memory.steps("eval/episode/return/mean") == [2 * STEPS - ENVS]
    assert run.memory.values("eval/episode/return/mean") == [run.evaluation.last_mean_reward]


def test_gradient_norms_are_those_that_pytorch_then_clips(monkeypatch, tmp_path):
    norms, clip = [], torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *args: norms.append(clip(*args).item()))
    memory, model = Memory(), sb3.PPO("MlpPolicy", envs_of(Countdown), 1e-3, LENGTH, 16, 3, **small())
    watch(model.learn, [memory], "grad_norm")(
        2 * STEPS, callback=lambda *_: model.save(tmp_path / "m") or True
    )
    assert min(norms) > model.max_grad_norm
    assert memory.values("grad_norm/mean") == pytest.approx([np.mean(norms[:6]), np.mean(norms[6:])])


def test_training_is_as_without_rollscope():
    unwatched = make_ppo(envs_of(Countdown)).learn(2 * STEPS)
    watched = watch(make_ppo(envs_of(Countdown)).learn, [], "basic,grad_norm")(2 * STEPS)
    assert (watched.policy.parameters_to_vector() == unwatched.policy.parameters_to_vector()).all()


def test_the_score_is_from_inside_wrappers_that_clip_rewards():
    memory, model = Memory(), make_ppo(envs_of(lambda: gym.wrappers.ClipReward(Monitor(Countdown()), 0, 1)))
    watch(model.learn, [memory])(2 * STEPS)
    assert_episodes_are_the_monitors(memory, model)


def test_without_a_monitor_rewards_are_summed():
    with_monitor, without = Memory(), Memory()
    watch(make_ppo(envs_of(lambda: Monitor(Countdown()))).learn, [with_monitor])(2 * STEPS)
    watch(make_ppo(VecNormalize(envs_of(Countdown))).learn, [without])(2 * STEPS)
    for key in ("episode/count", "episode/return/mean", "episode/length/max"):
        assert without.values(key) == with_monitor.values(key) != []


def test_a_second_call_continues_the_run_and_a_part_of_a_report_is_not_lost():
    memory, model = Memory(), make_ppo(envs_of(lambda: Monitor(Countdown())))
    learn = watch(model.learn, [memory], MetricsCallback(report_every=2))
    learn(3 * STEPS)
    first = memory.info
    learn(STEPS, reset_num_timesteps=False)
    assert [record.step for record in memory.records] == [2 * STEPS, 3 * STEPS, 4 * STEPS]
    assert (memory.info.id, memory.info.resume_step, first.config["n_steps"]) == (first.id, 3 * STEPS, LENGTH)
    assert_episodes_are_the_monitors(memory, model)


def test_a_failure_in_mid_rollout_loses_no_episode_and_closes_the_loggers():
    memory, model = Memory(), make_ppo(envs_of(lambda: Monitor(Countdown())))
    with pytest.raises(ZeroDivisionError):
        watch(model.learn, [memory], "basic,rollout_stats")(
            9 * STEPS, callback=lambda *_: bool(1 / (model.num_timesteps - STEPS - 20))
        )
    assert (memory.steps("episode/count"), memory.steps("losses/actor/mean")) == (
        [STEPS, STEPS + 20],
        [STEPS],
    )
    assert_episodes_are_the_monitors(memory, model)
    assert memory.closed
    assert model.logger.output_formats == []


class BufferWithoutEnds(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        self.episode_starts[:] = 0
        super().compute_returns_and_advantage(last_values, np.zeros_like(dones))


def test_a_buffer_that_ignores_episode_ends_is_named_and_a_sound_one_gives_its_discounts():
    sound, broken = Memory(), Memory()
    for memory, buffer in [(sound, RolloutBuffer), (broken, BufferWithoutEnds)]:
        settings = {
            "n_steps": 128,
            "n_epochs": 4,
            "learning_rate": 0.02,
            "gamma": 0.9,
            "gae_lambda": 0.8,
            **small(),
        }
        model = sb3.PPO("MlpPolicy", "CartPole-v1", rollout_buffer_class=buffer, **settings)
        watch(model.learn, [memory], "health")(4 * 128)
    assert not sound.alarms
    stages = {each.stage: each for record in sound.records for each in record.stages}
    assert stages["advantages"].detail.startswith("GAE, γ = 0.9, λ = 0.8")
    assert [each.status for each in stages.values()] == ["matches"] * 9
    assert [alarm.name for alarm in broken.alarms] == ["advantage_mismatch"]
    assert "ignore the ends of terminated episodes" in broken.alarms[0].message


def test_a_loss_that_takes_the_maximum_is_named(monkeypatch):
    monkeypatch.setattr(sb3.ppo.ppo, "th", SimpleNamespace(**vars(torch) | {"min": torch.max}))
    memory, settings = Memory(), {"n_steps": 128, "n_epochs": 4, "learning_rate": 0.02, **small()}
    watch(sb3.PPO("MlpPolicy", "CartPole-v1", **settings).learn, [memory], "health")(2 * 128)
    assert memory.alarms[0].name == "actor_loss_mismatch"


def test_a_variant_of_ppo_whose_variables_mean_something_else_keeps_its_own_means():
    class TwoHeads(sb3.PPO):
        def train(self):
            for rollout_data in self.rollout_buffer.get(8):  # noqa: B007
                log_prob = advantages = policy_loss = value_loss = torch.zeros(8)  # noqa: F841
                values = torch.zeros(8, 2)  # noqa: F841
            self.logger.record("train/value_loss", 3.0)

    memory, model = Memory(), TwoHeads("MlpPolicy", envs_of(Countdown), n_steps=32, **small())
    watch(model.learn, [memory], "losses,critic_extra")(1)
    assert memory.values("losses/critic/mean") == [3]


def test_an_alarm_stops_training():
    memory, model = Memory(), make_ppo(envs_of(Countdown))
    health = HealthConfig(action="stop", max_grad_norm=1e-3)
    watch(model.learn, [memory], MetricsCallback("health", health=health))(9 * STEPS)
    assert [alarm.name for alarm in memory.alarms] == ["exploding_gradients"]
    assert model.num_timesteps == STEPS + ENVS


@pytest.mark.parametrize("library", [sb3, sbx], ids=["sb3", "sbx"])
def test_an_off_policy_algorithm_reports_every_1024_steps(library):
    env, memory = envs_of(lambda: Monitor(Countdown())), Memory()
    model = library.SAC("MlpPolicy", env, buffer_size=2000, batch_size=8, train_freq=50, **small())
    watch(model.learn, [memory], ALL)(1100)
    assert memory.steps("episode/count") == [1024, 1100]
    assert_episodes_are_the_monitors(memory, model)
    assert_notice_is_true(OFF_POLICY, memory)
    assert memory.values("losses/critic/mean")[-1] == model.logger.name_to_value["train/critic_loss"]
    assert not [key for key in memory.keys if "target" in key]
    with pytest.raises(InputError, match="cannot give CRITIC_EXTRA"):
        watch(model.learn, [], "critic_extra")


@pytest.mark.parametrize("learning_starts", [1000, 1002])
def test_a_delayed_actors_loss_is_that_of_its_last_update(learning_starts):
    env, memory, recorded = envs_of(lambda: Monitor(Countdown())), Memory(), []
    model = sbx.TD3(
        "MlpPolicy", env, buffer_size=2000, batch_size=8, learning_starts=learning_starts, **small()
    )

    def note(*_):
        recorded.append(model.logger.name_to_value.get("train/actor_loss"))
        return True

    watch(model.learn, [memory], "losses")(1024, callback=note, log_interval=None)
    note()
    assert 0 in recorded[-2:]
    assert memory.values("losses/actor/mean") == [recorded[-1] or recorded[-2]]


def test_a2c_with_a_dict_of_observations_and_discrete_actions():
    def make():
        env = gym.make("CartPole-v1")
        space = gym.spaces.Dict(cart=env.observation_space)
        return Monitor(gym.wrappers.TransformObservation(env, lambda obs: {"cart": obs}, space))

    memory, model = Memory(), sb3.A2C("MultiInputPolicy", envs_of(make), n_steps=100, **small())
    watch(model.learn, [memory], "basic,rollout_obs,rollout_stats,grad_norm")(400)
    assert_episodes_are_the_monitors(memory, model)
    assert {"rollout_batch/obs/cart/std", "losses/actor/mean", "grad_norm/mean"} <= memory.keys


def test_the_model_itself_is_refused():
    with pytest.raises(InputError, match=r"takes `model\.learn`"):
        watch(make_ppo(envs_of(Countdown)), [])


def test_the_example(tmp_path):
    assert_example_runs("sb3_ppo.py", tmp_path, 1024)


def test_the_monitors_score_is_the_return_with_the_clipped_sum_beside_it():
    class Scores(Countdown):
        def step(self, action):
            self.time += 1
            info = {"is_success": True} if self.time == 4 else {}
            return np.float32([0, 0]), {1: 5.0, 2: 10.0}.get(self.time, 0.0), self.time == 4, False, info

    memory = Memory()
    model = make_ppo(envs_of(lambda: gym.wrappers.ClipReward(Monitor(Scores()), -1, 1)))
    watch(model.learn, [memory], "episodes")(STEPS)
    found = [memory.values(f"episode/{key}/mean") for key in ("return", "reward_sum", "is_success")]
    assert found == [[15], [2], [1]]


def test_the_config_tells_settings_apart_and_seeds_not():
    def config(env="Pendulum-v1", g=10, scale=1, seed=0, **settings):
        def scaled(env):
            return gym.wrappers.TransformReward(env, lambda reward: scale * reward)

        envs = make_vec_env(env, seed=seed, env_kwargs={"g": g} if g else {}, wrapper_class=scaled)
        memory = Memory()
        watch(sb3.PPO("MlpPolicy", envs, seed=seed, **settings).learn, [memory], "losses")(0)
        return {**memory.info.config, "seed": None}

    configs = [
        config(),
        config(g=1),
        config(scale=2),
        config("CartPole-v1", g=None),
        config(clip_range=0.1),
        config(policy_kwargs={"net_arch": [4]}),
        config(learning_rate=lambda remaining: 3e-4 * remaining),
        config(learning_rate=lambda remaining: 3e-4 * remaining**2),
    ]
    assert len(set(map(str, configs))) == len(configs)
    assert config(seed=1) == configs[0]
    assert (configs[1]["env"], configs[1]["env_options"], configs[4]["clip_range"]) == (
        "Pendulum-v1",
        {"g": 1},
        0.1,
    )
    assert configs[-1]["learning_rate"][::2] == [3e-4, 7.5e-5, 0]
