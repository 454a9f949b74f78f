"""`watch` in PyTorch loops: the example's PPO, and small loops with answers that are known."""

import copy
import os
import pickle
import subprocess
import sys
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("tensordict")

import gymnasium as gym
import torch
from tensordict import TensorDict
from torch import nn

from rollscope import ALL, MetricsCallback
from rollscope.callbacks import HealthConfig
from rollscope.core.errors import InputError
from rollscope.core.signals.parameters import coordinates_of
from rollscope.diagnosis.config import AlarmError
from rollscope.integrations.torch import watch
from rollscope.integrations.torch.env_steps import EnvSteps
from rollscope.integrations.torch.network import Network
from tests.integrations.support import KEYS, ROOT, Memory

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:Not logged, for want of signals")]
torch.set_num_threads(1)
ONES, NO = np.ones(2), np.zeros(2, bool)


def run_example(*changes):
    source = (ROOT / "examples" / "integrations" / "torch_ppo.py").read_text("utf-8")
    for old, new in [("50_000", "4096"), ("loggers = [", "loggers = [memory]  # ["), *changes]:
        assert source.count(old) == 1
        source = source.replace(old, new)
    names = {"memory": Memory(), "Unwatched": Unwatched}
    exec(source, names)
    stages = {each.stage: each.status for record in names["memory"].records for each in record.stages}
    return SimpleNamespace(**names, stages=stages)


class Unwatched:
    def ignore(self, *_, **__):
        pass

    __init__ = __exit__ = step = minibatch = update = ignore

    def __enter__(self):
        return self


@pytest.fixture(scope="module")
def example():
    return run_example()


def small(level, **options):
    model, memory = nn.Linear(3, 1), Memory()
    return watch(model, torch.optim.SGD(model.parameters(), 0.1), [memory], level, **options), memory


def test_the_example_has_every_key_and_stage_and_no_alarm(example):
    wanted = {key for keys in KEYS.values() for key in keys if "*" not in key}
    assert wanted | {"layers/actor/2/effective_rank", "layers/critic/0/dormant_share"} <= example.memory.keys
    assert (example.memory.alarms, example.memory.closed) == ([], True)
    assert list(example.stages.values()) == ["matches"] * 9


def test_watching_changes_no_bit_of_the_weights(example):
    unwatched = run_example(("with watch(", "with Unwatched("))
    assert all(map(torch.equal, example.agent.parameters(), unwatched.agent.parameters()))


@pytest.mark.parametrize(
    ("right", "wrong", "stage"),
    [
        ("GAMMA * going[t] *", "GAMMA *", "advantages"),
        ("-torch.min(", "-torch.max(", "actor_loss"),
        (
            "        for _ in range(EPOCHS)",
            "        for _ in optimizer.state.clear() or range(EPOCHS)",
            "optimiser",
        ),
    ],
)
def test_a_planted_bug_gets_its_stage(right, wrong, stage):
    run = run_example((right, wrong), ("Callback(ALL", 'Callback("health"'))
    assert [name for name, status in run.stages.items() if status == "departs"] == [stage]
    assert run.memory.alarms


def test_a_loop_that_does_not_bootstrap_at_time_limits_is_told_so_without_an_alarm():
    run = run_example(
        ("reward[env] += GAMMA *", "reward[env] += 0 *"),
        ("=same_step)", "=same_step, max_episode_steps=12)"),
        ("Callback(ALL", 'Callback("health"'),
    )
    details = [each.detail for record in run.memory.records for each in record.stages]
    assert any("time limits count as terminations" in detail for detail in details)
    assert run.memory.alarms == []


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_episodes_are_the_envs_own_behind_a_reward_wrapper_in_each_autoreset_mode(mode):
    def make():
        env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=25), 1000)
        return gym.wrappers.TransformReward(env, lambda reward: reward / 4)

    envs, rng = gym.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode), np.random.default_rng(0)
    envs.reset(seed=0)
    scope, memory = small("episodes")
    with scope, warnings.catch_warnings(record=True, action="always") as said:
        for length in (5, 32, 20, 32, 32):  # no episode ends in the first
            for _ in range(length):
                _, reward, terminated, truncated, info = envs.step(rng.integers(2, size=3))
                scope.step(reward, terminated, truncated, info)
                if mode == "Disabled" and (terminated | truncated).any():
                    envs.reset(options={"reset_mask": terminated | truncated})
            scope.minibatch(None, value=torch.zeros(length * 3))
            scope.update()
    returns = [score for env in envs.envs for score in env.env.return_queue]
    counts = [count for count in memory.values("episode/count") if count]
    assert (sum(counts), memory.records[-1].step) == (len(returns), 3 * 121)
    for key, scale in [("return", 1), ("length", 1), ("reward_sum", 0.25)]:
        assert np.dot(counts, memory.values(f"episode/{key}/mean")) == pytest.approx(scale * sum(returns))
    assert sum("trains on dummy steps" in str(each.message) for each in said) == (mode == "NextStep")


def rollout_of(steps, autoreset=None, **fields):
    env_steps = EnvSteps(autoreset)
    for reward, terminated, info in steps:
        env_steps.add(reward, terminated, None, info)
    return env_steps.take(fields)


def test_sparse_rewards_leave_the_autoreset_mode_open_and_that_is_said():
    steps = [(torch.zeros(2), torch.tensor([time == 1, False]), None) for time in range(4)]
    with pytest.warns(UserWarning, match="autoreset="):
        assert rollout_of(steps)[0].valid.all()
    assert rollout_of(steps, "next_step")[0].valid[:, 0].tolist() == [True, True, False, True]


def test_a_lone_env_with_an_info_and_sparse_rewards_has_no_dummy_steps():
    with pytest.warns(UserWarning, match="autoreset="):
        assert rollout_of([(0.0, time == 1, {"prob": 1}) for time in range(4)])[0].valid.all()


def test_a_list_of_tensors_is_stacked_and_a_seed_too_large_for_an_array_is_skipped():
    reward = [*torch.ones(2, requires_grad=True)]
    rollout, loose = rollout_of([(reward, NO, {"seed": 2**100})])
    assert (rollout.reward.tolist(), rollout.env_metrics, loose) == ([[1, 1]], {}, {})


def test_a_lost_life_ends_no_episode_and_the_infos_of_each_env_are_read():
    lost = (ONES, np.array([True, False]), {"lives": np.array([2, 3])})
    assert np.isnan(rollout_of([lost])[0].episode_return).all()
    final = np.array([None, {"episode": {"r": np.array([7.0])}, "is_success": True}])
    rollout, loose = rollout_of([lost, (ONES, ~lost[1], {"final_info": final, "lives": np.array([2, 3])})])
    assert (rollout.episode_return[1, 1], rollout.is_success[1, 1]) == (7, 1)
    assert (list(rollout.env_metrics), loose["is_success"].tolist()) == (["lives"], [True])


def test_tensors_are_taken_as_the_loop_has_them():
    reward, steps = torch.zeros(2, 1, dtype=torch.bfloat16), EnvSteps("same_step")
    for _ in range(3):
        steps.add(reward.add_(1), torch.zeros(2, 1, dtype=torch.uint8), None, None)
    value = torch.ones(3, 2, 1, requires_grad=True).half()
    obs = TensorDict({"arm": {"angle": torch.ones(3, 2, 5)}}, [3, 2])
    rollout, _ = steps.take({"value": value, "obs": obs, "action": [torch.ones(2)] * 3})
    assert rollout.reward.tolist() == [[1, 1], [2, 2], [3, 3]]
    assert (rollout.value.shape, rollout.obs["arm/angle"].shape) == ((3, 2), (3, 2, 5))
    assert (rollout.value.dtype, rollout.action.dtype) == (np.float32, np.int32)
    one_env, _ = rollout_of([(1.0, False, {"height": 2})] * 3, obs=np.ones((3, 4)))
    assert (one_env.obs.shape, one_env.env_metrics["height"].tolist()) == ((3, 1, 4), [[2]] * 3)


def test_steps_and_minibatches_copy_nothing_to_the_host():
    """A tensor on the meta device has no values, so any read of one raises."""
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to("meta")
    optimizer, ones = torch.optim.SGD(model.parameters(), 0.1), torch.ones(2, device="meta")
    scope = watch(model, optimizer, [], ALL)
    scope.step(ones, ones > 1, ones > 1, {"height": ones, "log": {"mean": ones.mean()}})
    value = model(torch.ones(999, 3, device="meta"))
    value.sum().backward()
    optimizer.step()
    scope.minibatch({"critic": value.mean()}, value=value)
    with pytest.raises(NotImplementedError, match="meta"), scope:
        scope.update()


def test_minibatches_may_change_in_number_and_size_and_the_rate_is_the_loops():
    (scope, memory), rng, expected = small("losses,actor_extra,throughput"), np.random.default_rng(0), []
    with scope:
        for sizes in ([], [8, 8, 5], [8], [9, 3, 1, 9, 9]):
            time.sleep(0.05)
            scope.step(ONES, NO, NO)
            ratios = [rng.normal(size=size) for size in sizes]
            for each in ratios:
                scope.minibatch({"actor": each.sum()}, log_ratio=torch.tensor(each)[:, None])
            scope.update()
            if sizes:
                expected.append(np.mean([(x.sum(), np.mean(np.expm1(x) - x)) for x in ratios], axis=0))
    found = np.transpose([memory.values("losses/actor/mean"), memory.values("policy/approx_kl/mean")])
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert max(memory.values("throughput/train_sps")) < 2 / 0.05


def test_gradients_are_from_before_clipping_and_two_optimisers_make_one_step():
    model = nn.ModuleDict({"actor": nn.Linear(3, 2), "critic": nn.Linear(3, 1)})
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in model.values()]
    network, grads, updates = Network(model, optimizers, ALL), {}, {}
    for (name, part), optimizer in zip(model.items(), optimizers, strict=True):
        part(torch.randn(5, 3)).square().sum().backward()
        grads |= {f"{name}/{key}": each.grad.numpy().copy() for key, each in part.named_parameters()}
        nn.utils.clip_grad_norm_(part.parameters(), 0.1)
        updates |= {f"{name}/{key}": -0.5 * each.grad.numpy() for key, each in part.named_parameters()}
        optimizer.step()
    found = network.take()["gradients"]
    grads, updates = ([each[name] for name in found.names] for each in (grads, updates))
    np.testing.assert_allclose(found.grad[:, 0], [*map(np.linalg.norm, grads)], rtol=1e-5)
    np.testing.assert_allclose(found.update[:, 0], [*map(np.linalg.norm, updates)], atol=1e-6)
    np.testing.assert_allclose(found.coordinates[:, 0], coordinates_of(grads, updates), atol=1e-6)


def test_every_step_is_measured_when_there_are_more_than_the_buffer_holds():
    model = nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    network, sizes = Network(model, [optimizer], ALL), np.arange(1.0, 41)
    for size in sizes:
        optimizer.zero_grad()
        for _ in range(2):  # gradients accumulate
            model(torch.tensor([size / 2, 0, 0]).float()).backward()
        nn.utils.clip_grad_value_(model.parameters(), 30)
        optimizer.step()
    found = network.take()["gradients"]
    np.testing.assert_allclose([found.grad[0], found.update[0]], [sizes, sizes.clip(max=30) / 2], rtol=1e-4)


def test_what_the_loop_does_between_steps_is_neither_a_gradient_nor_an_update():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    network = Network(model, [optimizer], ALL)
    for size in (1.0, 2.0, 4.0):
        optimizer.zero_grad()
        model(torch.tensor([size])).backward()
        model.bias.grad = None  # as TRPO does to the parameters that its critic shares
        if size == 4:
            found = network.take()["gradients"]
        optimizer.step()
        nn.init.constant_(model.weight, 100)
    assert (found.grad.tolist(), found.update[0].tolist()) == ([[0, 0], [1, 2]], [0, 0])
    assert found.update[1] == pytest.approx([0.5, 1])
    assert network.take()["gradients"].grad[1, 0] == 4


def test_the_loss_scale_of_float16_is_not_taken_for_a_gradient():
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    network = Network(model, [optimizer], ALL)
    network.activations.start()
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.ones(2, 3)).float().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert network.take()["gradients"].grad[:, 0] == pytest.approx([1, 3**0.5])


def test_a_compiled_step_compiles_no_more_graphs_as_it_goes():
    model, graphs = nn.Linear(3, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    network = Network(model, [optimizer], ALL)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step():
        optimizer.zero_grad()
        model(torch.ones(1, 3)).sum().backward()
        optimizer.step()

    step()
    first = len(graphs)
    for _ in range(3):
        step()
    assert len(graphs) == first
    assert network.take()["gradients"].update[0] == pytest.approx([0.5] * 4)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.mix, self.lstm = nn.Conv2d(1, 3, 3), nn.Conv2d(3, 2, 3), nn.LSTM(8, 5)
        self.actor, self.critic = nn.Linear(5, 2), nn.Linear(5, 1)

    def forward(self, images):
        self.features = self.mix(self.conv(images).relu_()).flatten(1).tanh()
        self.memory = torch.cat([self.lstm(each[None])[0] for each in self.features])
        return self.actor(self.memory).sum() + self.critic(self.memory).sum()


def test_activations_are_what_the_next_layer_takes_in_and_the_model_can_still_be_saved():
    model = Recurrent()
    network = Network(model, [torch.optim.SGD(model.parameters(), 0.1)], ALL)
    network.activations.start()
    pickle.dumps(copy.deepcopy(model))
    model(torch.randn(20, 1, 6, 6))
    found = network.take()["activations"]
    assert ({path: rows.shape for path, rows in found.hidden.items()}, found.last) == (
        {"conv": (256, 3), "mix": (20, 8), "lstm": (20, 5)},
        ("lstm",),
    )
    assert found.hidden["conv"].min() == 0
    np.testing.assert_array_equal(found.hidden["mix"], model.features.detach())
    np.testing.assert_array_equal(found.hidden["lstm"], model.memory.detach())


def call(scope, calls):
    for method, *arguments, fields in calls:
        getattr(scope, method)(*arguments, **fields)


def test_an_alarm_is_raised_in_the_loop():
    scope, memory = small(MetricsCallback("health", health=HealthConfig(action="raise")))
    with pytest.raises(AlarmError, match="reward of env 1"), scope:
        call(scope, [("step", np.array([1, np.nan]), NO, NO, {}), ("update", {})] * 1000)
    assert memory.closed
    assert memory.records[-1].step < 2 * 200


STEP = ("step", ONES, NO, NO, {})


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([("update", {})], "`update` needs a call of `step"),
        ([STEP], "`update` was never called"),
        ([STEP, ("update", {"value": torch.ones(4, 2)})], r"`value` must .* \[1, 2, ...\] .* it is \[4, 2\]"),
        ([STEP, ("update", {"dones": ONES})], "no field `dones`"),
        ([STEP, ("update", {"value": "high"})], "`value` must be a tensor"),
        ([STEP, ("step", np.ones(3), NO, NO, {}), ("update", {})], "`reward` must have one type, device and"),
        ([("minibatch", None, {"ratio": ONES})], "no field `ratio`"),
        (
            [STEP, ("minibatch", None, {"value": ONES, "value_target": np.ones((2, 2))}), ("update", {})],
            r"`value` is shaped \[2\] and `value_target` \[2, 2\]",
        ),
    ],
)
def test_a_wrong_call_is_named(calls, message):
    scope, memory = small("episodes")
    with pytest.raises(InputError, match=message), scope:
        call(scope, calls)
    assert memory.closed


def test_a_forgotten_minibatch_is_named():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer, [], "losses") as scope:
        scope.step(ONES, NO, NO)
        optimizer.step()
        with pytest.warns(UserWarning, match=r"Call `minibatch\(losses\)`"):
            scope.update()


def test_a_wrong_model_or_optimiser_is_named():
    model, optimizer = nn.Linear(1, 1), torch.optim.SGD(nn.Linear(1, 1).parameters())
    for arguments, message in [
        ((model.state_dict(), optimizer), "`model` must be"),
        ((model, None), "`optimizer` must be"),
        ((model, optimizer), "trains none of the parameters"),
    ]:
        with pytest.raises(InputError, match=message):
            watch(*arguments, [])


def test_a_new_process_keeps_its_seeds_starts_jax_on_the_cpu_and_need_not_close_the_scope(tmp_path):
    script = """
import random, numpy as np, torch
random.seed(0), np.random.seed(0)
from rollscope.integrations.torch import watch
import jax
from rollscope import MetricsCallback
from rollscope.loggers import JsonlLogger
jax.config.update("jax_num_cpu_devices", 2)  # which JAX refuses once it has started
model, level = torch.nn.Linear(1, 1), MetricsCallback("episodes", report_every=5)
scope = watch(model, torch.optim.SGD(model.parameters()), [JsonlLogger("run.jsonl")], level)
assert jax.config.jax_platforms == "cpu"
scope.step(7.0, True, False)
scope.update()
assert (random.random(), np.random.rand()) == (random.Random(0).random(), np.random.RandomState(0).rand())
"""
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert '"episode/return/mean":7.0' in next(tmp_path.rglob("*.jsonl")).read_text().replace(" ", "")
