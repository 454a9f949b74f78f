"""The stages, on updates made in NumPy. tests/test_planted_bugs.py has them in training."""

import re
from functools import cache

import jax
import numpy as np
import optax
import pytest

from rollscope import Minibatch, Rollout
from rollscope.diagnosis.alarms import CONSEQUENCES, AlarmName
from rollscope.diagnosis.memory import Memories
from rollscope.diagnosis.stages import STAGES, replay
from tests.diagnosis.sampled import replayed, samples_of

TIME, ENVS, STEPS = 24, 16, 8
ADAM = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-3, eps=1e-5))


def standardised(values):
    return (values - values.mean()) / values.std()


def clipped(ratio, advantage, low=0.8, high=1.2):
    return -np.minimum(ratio * advantage, ratio.clip(low, high) * advantage)


def rounded(values):
    return np.asarray(values).astype(jax.numpy.bfloat16).astype(float)


def rollout_of(
    rng,
    envs=ENVS,
    gamma=0.97,
    lam=0.8,
    seen=lambda r: r,
    at_limits=1,
    cut_at_ends=True,
    leaks=False,
    cast=np.asarray,
):
    reward, final = rng.normal(size=(2, TIME, envs))
    value = cast(5 + np.cumsum(0.1 * rng.normal(size=(TIME + 1, envs)), axis=0))
    terminated = rng.random((TIME, envs)) < 0.04
    truncated = (rng.random((TIME, envs)) < 0.04) & ~terminated
    advantage, earned = np.zeros((TIME + 1, envs)), seen(reward)
    for t in reversed(range(TIME)):
        ended = (terminated[t] | truncated[t]) & cut_at_ends
        bootstrap = (value[t] + 0.1 * final[t]) * truncated[t] * at_limits
        error = earned[t] + gamma * np.where(ended, bootstrap, value[t + 1]) - value[t]
        advantage[t] = cast(error + gamma * lam * (~ended | leaks & truncated[t]) * advantage[t + 1])
    fields = {
        "reward": reward,
        "value": value[:-1],
        "advantage": advantage[:-1],
        "log_prob": -1 - final**2 / 2,
    }
    return Rollout(
        terminated=terminated, truncated=truncated, value_target=(value + advantage)[:-1], **fields
    )


def minibatches_of(
    rng,
    rollout,
    order=lambda rng, rows: rng.permutation(rows),
    normalise=standardised,
    actor=clipped,
    critic=lambda value, old, target: (value - target) ** 2 / 2,
    log_ratio=lambda new, old: new - old,
    entropy_weight=-0.01,
    critic_weight=0.5,
    drift=0.05,
    sizes=STEPS // 2,
):
    """Two epochs of four steps, over which the policy and the critic move the right way."""
    rows, steps = rollout.value.size, []
    for step, picks in enumerate(each for _ in range(2) for each in np.split(order(rng, rows), sizes)):
        raw, old, target, old_log_prob = (
            each.ravel()[picks]
            for each in (rollout.advantage, rollout.value, rollout.value_target, rollout.log_prob)
        )
        log_prob = old_log_prob + drift * step * (0.5 * standardised(raw) + rng.normal(size=raw.size))
        value, entropy = old + 0.1 * step * rng.normal(size=raw.size), 1 - 0.01 * step
        shift, advantage = log_ratio(log_prob, old_log_prob), normalise(raw)
        losses = {
            "actor": actor(np.exp(shift), advantage).mean(),
            "critic": critic(value, old, target).mean(),
        }
        losses["total"] = losses["actor"] + critic_weight * losses["critic"] + entropy_weight * entropy
        optional = {"advantage": advantage, "log_prob": log_prob, "old_value": old}
        steps.append(Minibatch(losses, shift, 0.2, entropy, value, target, **optional))
    return steps


@cache
def learner(optimizer):
    def step(carry, grads):
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (carry[0] + updates, state), updates

    return jax.jit(lambda params, state, grads: jax.lax.scan(step, (params, state), grads))


def samples(gae=None, change=lambda rollout: rollout, optimizer=ADAM, carries_state=True, **loss):
    rng, params, updates = np.random.default_rng(0), np.full(64, 0.1, "float32"), []
    state = optimizer.init(params)
    for _ in range(2):
        rollout = change(rollout_of(rng, **gae or {}))
        grads = np.float32(rng.normal(size=(STEPS, 64)) * rng.uniform(0.02, 0.2, size=(STEPS, 1)))
        (params, later), steps = learner(optimizer)(params, state, grads)
        state = later if carries_state else state
        minibatches = zip(minibatches_of(rng, rollout, **loss), grads, np.asarray(steps), strict=True)
        learning = ({"minibatch": each.replace(grads=grad, updates=step)} for each, grad, step in minibatches)
        updates.append([{"rollout": rollout}, *learning, {"params": params}])
    return samples_of(*updates)


usual_samples = cache(samples)


def departures(stages):
    return [name for name, stage in stages.items() if stage.status == "departs"]


def value_clipped(value, old, target):
    return np.maximum((value - target) ** 2, (old + (value - old).clip(-0.2, 0.2) - target) ** 2)


SOUND = [
    ("advantages", "GAE, γ = 0.97, λ = 0.8; cut at ends", {}),
    ("advantages", "γ = 1, λ = 0, rewards × 20", {"gae": {"gamma": 1, "lam": 0, "seen": lambda r: 20 * r}}),
    ("advantages", "rewards clipped to ±1", {"gae": {"seen": lambda r: r.clip(-1, 1)}}),
    ("advantages", "running scale", {"gae": {"seen": lambda r: r / np.linspace(1, 2, TIME)[:, None]}}),
    ("advantages", "cut at ends", {"gae": {"cast": rounded}}),
    ("advantages", "normalised values", {"change": lambda r: r.replace(value=(r.value - 5) / 3)}),
    ("targets", "normalised", {"change": lambda r: r.replace(value_target=standardised(r.value_target))}),
    ("sampling", "an epoch of 4 covers it once", {}),
    ("critic_loss", "the squared error, × 0.5", {"sizes": [100, 200, 300]}),
    ("normalisation", "by minibatch", {}),
    (
        "normalisation",
        "by rollout",
        {
            "change": lambda r: r.replace(advantage=standardised(r.advantage)),
            "normalise": lambda a: a,
            "gae": {"envs": 512},
        },
    ),
    ("actor_loss", "an entropy bonus of 0.01", {}),
    ("normalisation", "none", {"normalise": lambda a: a}),
    ("normalisation", "not centred", {"normalise": lambda a: a / a.std()}),
    ("ratio", "new ÷ old", {}),
    ("actor_loss", "ε = 0.2", {"gae": {"envs": 512}}),
    ("actor_loss", "0.28 above", {"actor": lambda r, a: clipped(r, a, high=1.28)}),
    ("actor_loss", "KL penalty", {"actor": lambda r, a: clipped(r, a) + 0.3 * (r - 1 - np.log(r))}),
    (
        "actor_loss",
        "dual clip",
        {
            "actor": lambda r, a: np.where(a < 0, np.minimum(clipped(r, a), -2 * a), clipped(r, a)),
            "drift": 0.1,
        },
    ),
    ("critic_loss", "clipped at 0.2 around the old value", {"critic": value_clipped}),
    ("critic_loss", "Huber's loss, δ = 1", {"critic": lambda v, _, g: optax.huber_loss(v, g)}),
    ("optimiser", "Adam, β = (0.9, 0.999), ε = 1e-05, gradients clipped to a norm of 0.5; updates reach", {}),
    ("optimiser", "Adam", {"optimizer": optax.adamw(optax.linear_schedule(0, 1e-3, 9), weight_decay=0.01)}),
    ("optimiser", "RMSProp, decay 0.9", {"optimizer": optax.rmsprop(1e-3)}),
    ("optimiser", "SGD, momentum 0.9", {"optimizer": optax.sgd(0.1, momentum=0.9)}),
]


@pytest.mark.parametrize(("stage", "words", "options"), SOUND, ids=[words for _, words, _ in SOUND])
def test_a_right_formula_is_named_and_nothing_departs(stage, words, options):
    alarms, stages = replayed(samples(**options))
    assert (alarms, departures(stages), list(stages)) == ({}, [], list(STAGES))
    assert (stages[stage].status, words in stages[stage].detail) == ("matches", True), stages[stage]


@pytest.mark.parametrize(("size", "epsilon"), [(1e-3, 1e-5), (1e-6, 1e-8), (3e-8, 1e-8)])
def test_normalised_advantages_of_a_solved_task_are_sound(size, epsilon):
    def solved(r):
        """Every value is near 1, and the advantages are as small as `size`."""
        raw = size * r.advantage
        return r.replace(
            reward=size * r.reward + np.where(r.terminated, 1, 1 - 0.97),
            value=np.float32(1 + size * r.value),
            value_target=np.float32(1 + size * r.value_target),
            advantage=(raw - raw.mean()) / (raw.std() + epsilon),
        )

    def unlearned(r):
        return solved(r).replace(value_target=solved(r).value)

    alarms, stages = replayed(samples(change=solved, normalise=lambda a: a))
    assert (alarms, departures(stages)) == ({}, []), stages
    assert "value_target_mismatch" in replayed(samples(change=unlearned, normalise=lambda a: a))[0]


FAULTY = {
    "ends ignored": ("advantages", "advantage_mismatch", {"gae": {"cut_at_ends": False}}),
    "leak at time limits": ("advantages", None, {"gae": {"leaks": True}}),
    "other rewards": ("advantages", None, {"gae": {"seen": lambda r: r[::-1]}}),
    "value added": (
        "advantages",
        None,
        {"change": lambda r: r.replace(advantage=r.reward + r.value, value_target=r.reward + 2 * r.value)},
    ),
    "lambda above 1": ("advantages", None, {"gae": {"lam": 1.1}}),
    "a sum that explodes": ("advantages", None, {"gae": {"lam": 4}}),
    "twice the advantage": (
        "targets",
        None,
        {"change": lambda r: r.replace(value_target=r.value + 2 * r.advantage)},
    ),
    "with replacement": ("sampling", None, {"order": lambda rng, rows: rng.integers(rows, size=rows)}),
    "divided by the variance": ("normalisation", None, {"normalise": lambda a: (a - a.mean()) / a.var()}),
    "inverted": ("ratio", "ratio_mismatch", {"log_ratio": lambda new, old: old - new}),
    "ratio of logs": ("ratio", None, {"log_ratio": lambda new, old: np.log(abs(old / new))}),
    "one-sided clip": ("actor_loss", None, {"actor": lambda r, a: clipped(r, a, low=0)}),
    "no clip in a large minibatch": (
        "actor_loss",
        None,
        {"actor": lambda r, a: -r * a, "gae": {"envs": 512}},
    ),
    "ratio dropped": (
        "actor_loss",
        None,
        {"actor": lambda r, a: -np.minimum(a, r.clip(0.8, 1.2) * a), "drift": 0.002},
    ),
    "entropy in the total": ("actor_loss", "entropy_sign", {"entropy_weight": 0.01}),
    "critic left out": ("critic_loss", None, {"critic_weight": 0}),
    "critic subtracted": ("critic_loss", None, {"critic_weight": -0.5}),
    "actor negated": ("actor_loss", "actor_loss_mismatch", {"actor": lambda r, a: -clipped(r, a)}),
    "A − V": (
        "targets",
        "value_target_mismatch",
        {"change": lambda r: r.replace(value_target=r.advantage - r.value)},
    ),
    "twice the bootstrap": ("advantages", None, {"gae": {"at_limits": 2}}),
    "clipped and broadcast": (
        "critic_loss",
        "critic_loss_mismatch",
        {"critic": lambda value, old, target: value_clipped(value[:, None], old, target)},
    ),
    "old value": ("critic_loss", None, {"critic": lambda value, old, target: (old - target) ** 2}),
    "state lost": ("optimiser", "optimiser_mismatch", {"carries_state": False}),
    "betas swapped": ("optimiser", None, {"optimizer": optax.adam(1e-3, b1=0.999, b2=0.5)}),
}


@pytest.mark.parametrize("case", FAULTY)
def test_a_fault_departs_at_its_stage_and_is_an_alarm_only_if_it_is_known(case):
    stage, alarm, options = FAULTY[case]
    alarms, stages = replayed(samples(**options))
    assert (departures(stages)[:1], alarm in alarms if alarm else not alarms) == ([stage], True), (
        alarms,
        stages,
    )


@pytest.mark.parametrize(
    ("actor", "status"),
    [(clipped, "matches"), (lambda r, a: -np.maximum(r * a, r.clip(0.8, 1.2) * a), "departs")],
)
@pytest.mark.parametrize("has_remainder", [False, True])
def test_the_clip_is_judged_at_the_last_of_very_many_gradient_steps(actor, status, has_remainder):
    rng, updates = np.random.default_rng(0), []
    for _ in range(2):
        rollout = rollout_of(rng)
        unclipped, later = (minibatches_of(rng, rollout, actor=actor, drift=each) for each in (1e-3, 0.05))
        later += minibatches_of(rng, rollout, actor=actor, sizes=STEPS)[-1:] if has_remainder else []
        updates.append([{"rollout": rollout}, *({"minibatch": each} for each in 10 * unclipped + later)])
    stage = replayed(samples_of(*updates))[1]["actor_loss"]
    assert (stage.status, "not judged" in stage.detail) == (status, False), stage


def test_a_clipped_loss_of_values_far_from_their_targets_is_not_taken_for_hubers():
    far = samples(
        change=lambda r: r.replace(value=r.value - 200),
        critic=lambda value, old, target: (old + (value - old).clip(-1, 1) - target) ** 2,
    )
    assert "clipped at 1 around the old value" in replayed(far)[1]["critic_loss"].detail


def test_a_worked_example_quotes_the_rollout_and_adds_up():
    detail = replayed(samples(gae={"cut_at_ends": False}))[1]["advantages"].detail
    example = detail[detail.index("For env") :]
    env, time, r, gamma, following, value, decay, later, expected, found = map(
        float, re.findall(r"-?\d+(?:\.\d+)?", example)[:10]
    )
    rollout, at = rollout_of(np.random.default_rng(0), cut_at_ends=False), (int(time), int(env))
    assert (r, value, found) == pytest.approx(
        (rollout.reward[at], rollout.value[at], rollout.advantage[at]), 1e-3
    )
    assert r + gamma * following - value + decay * later == pytest.approx(expected, abs=2e-3)
    assert abs(expected - found) > 1


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"GAMMA": 0.97, "ppo/gae_lambda": 0.8, "clip_eps": 0.2, "max_grad_norm": 0.5}, None),
        ({"gamma": 0.97, "scheduler/gamma": 0.1, "lam": "high", "clip_range": None}, None),
        ({"discounting": 0.8, "gae_lambda": 0.97}, "γ = 0.97, but the config says discounting = 0.8"),
        ({"CLIP_EPS": 0.1}, "ε = 0.2, but the config says CLIP_EPS = 0.1"),
        ({"ENT_COEF": 0.01, "vf_coef": 0.5, "norm_adv": True}, None),
        ({"value_loss_coef": 0.25}, None),  # of the whole square
        ({"entropy_cost": 0.001}, "entropy's weight = 0.01, but the config says entropy_cost = 0.001"),
        ({"vf_coef": 1.0}, "critic's weight = 0.5, but the config says vf_coef = 1.0"),
        ({"max_grad_norm": 10}, "limit = 0.5, but the config says max_grad_norm = 10"),
    ],
)
def test_settings_are_compared_with_the_config(config, words):
    alarms, _ = replayed(usual_samples(), config)
    assert list(alarms) == ["config_mismatch"] * bool(words)
    assert all(words in message for _, message in alarms.values())


@pytest.mark.parametrize(
    ("update", "improved", "fires"),
    [(127, False, True), (127, True, False), (127, None, False), (63, False, False)],
)
def test_a_departure_is_an_alarm_once_the_run_has_failed_to_learn(update, improved, fires):
    first, second = samples(**FAULTY["one-sided clip"][2])
    memory = replay([first], config={}, improved=improved).memory
    late = type(second)(**vars(second) | {"update": update})
    alarms = replay([first, late], config={}, improved=improved, memory=memory).alarms
    assert list(alarms) == ["stage_departs"] * fires
    assert all("actor_loss is the first" in message for message in alarms.values())


def test_advantages_that_the_config_wants_normalised_must_be():
    alarms, _ = replayed(samples(normalise=lambda a: a - a.mean()), {"normalize_advantage": True})
    assert "the config says normalize_advantage = True" in alarms["config_mismatch"][1]


def test_a_clip_is_still_named_after_a_sample_that_does_not_reach_it():
    stages = replayed([samples(critic=value_clipped)[0], samples(critic=lambda v, _, g: (v - g) ** 2)[1]])[1]
    assert stages["critic_loss"].detail == "the squared error, clipped at 0.2 around the old value"


@pytest.mark.parametrize("is_flagged", [False, True])
def test_one_wrong_mask_on_a_last_step_stands_after_a_sample_without_one(is_flagged):
    rollout, later = (rollout_of(np.random.default_rng(seed)) for seed in (1, 2))
    terminated, ended = rollout.terminated.copy(), rollout.terminated | rollout.truncated
    env = np.argmax(~ended[-1] if is_flagged else terminated[-1])
    terminated[-1, env] = is_flagged
    assert terminated[-1, env] != rollout.terminated[-1, env]
    assert departures(of_rollouts(rollout.replace(terminated=terminated), later)[1]) == ["advantages"]


def test_a_final_value_that_is_nearly_the_reset_states_is_no_bootstrap_from_it():
    rng, truncated = np.random.default_rng(0), np.arange(TIME)[:, None] % 8 == np.full(ENVS, 5)
    value, final = 0.1 + 3e-5 * rng.normal(size=(2, TIME + 1, ENVS))
    value[5, 0] -= 3e-3
    advantage = np.zeros((TIME + 1, ENVS))
    for t in reversed(range(TIME)):
        advantage[t] = np.where(truncated[t], final[t], value[t + 1] + 0.9 * advantage[t + 1]) - value[t]
    fields = {"value": value[:-1], "advantage": advantage[:-1]}
    alarms, stages = of_rollouts(Rollout(0 * value[1:], truncated & False, truncated, **fields))
    assert (alarms, departures(stages)) == ({}, [])


def test_an_ignored_alarm_still_shows_as_a_departure():
    alarms, stages = replayed(samples(gae={"cut_at_ends": False}), ignore=["advantage_mismatch"])
    assert (alarms, departures(stages)) == ({}, ["advantages"])


def of_rollouts(*rollouts):
    return replayed(samples_of(*([{"rollout": each}] for each in rollouts)))


def test_a_stage_that_lacks_signals_says_which():
    _, stages = of_rollouts(rollout_of(np.random.default_rng(0)))
    assert vars(stages["ratio"]) == {
        "stage": "ratio",
        "status": "not judged",
        "detail": "pass Minibatch.log_ratio",
    }


@pytest.mark.parametrize("holds_the_value", [False, True])
def test_a_time_limit_needs_a_bootstrap_unless_the_reward_holds_it(holds_the_value):
    rollout = rollout_of(np.random.default_rng(0), seen=lambda r: 0.1 * r)
    future = 9.7 * rollout.value * rollout.truncated
    if holds_the_value:  # the step's own value, as in RSL-RL
        rollout = rollout_of(np.random.default_rng(0), seen=lambda r: 0.1 * (r + future), at_limits=0)
        rollout = rollout.replace(reward=rollout.reward + future)
    else:
        rollout = rollout_of(np.random.default_rng(0), seen=lambda r: 0.1 * r, at_limits=0)
    alarms, stages = of_rollouts(rollout)
    assert (list(alarms), departures(stages)) == (["time_limit_as_terminal"] * (not holds_the_value), [])
    assert ("the env's own reward" in stages["advantages"].detail) == holds_the_value


@pytest.mark.parametrize("is_sound", [True, False])
def test_steps_that_are_not_valid_may_hold_anything(is_sound):
    valid = np.arange(TIME)[:, None] < np.arange(ENVS) + 12
    rollout = rollout_of(np.random.default_rng(0), cut_at_ends=is_sound)
    rollout = jax.tree.map(
        lambda leaf: np.where(valid, leaf, np.nan) if leaf.dtype == float else leaf, rollout
    )
    alarms, stages = of_rollouts(rollout.replace(valid=valid))
    assert (list(alarms), stages["targets"].status) == (["advantage_mismatch"] * (not is_sound), "matches")


def test_a_bandit_is_no_env_that_fails_to_reset_and_is_not_asked_for_ppos_signals():
    def pulls(seed):
        action, always = (
            np.random.default_rng(seed).integers(3, size=(TIME, ENVS)),
            np.ones((TIME, ENVS), bool),
        )
        return Rollout(np.float32(action == 1), always, obs=np.float32(always), action=action)

    alarms, stages = of_rollouts(*map(pulls, range(4)))
    assert (alarms, list(stages), departures(stages)) == ({}, ["rollout", "optimiser"], [])


@pytest.mark.parametrize(
    ("env", "words"), [("positions", "have an effect"), ("late", "step before"), ("deaf", "none of")]
)
def test_only_an_action_without_any_effect_is_an_alarm(env, words):
    def steps(seed):
        force, other = np.random.default_rng(seed).normal(size=(2, 64, ENVS, 1))
        speed = np.cumsum(force, axis=0) - force
        obs = {
            "positions": np.cumsum(speed, 0) - speed,
            "late": np.roll(speed, 1, 0),
            "deaf": other.cumsum(0),
        }
        return Rollout(np.zeros((60, ENVS)), np.zeros((60, ENVS), bool), obs=obs[env][4:], action=force[4:])

    alarms, stages = of_rollouts(steps(0), steps(1))
    assert (list(alarms), words in stages["rollout"].detail) == (["action_ignored"] * (env == "deaf"), True)


@pytest.mark.parametrize("seed", range(12))
def test_no_sample_breaks_the_replay(seed):
    """Arrays go missing, shrink to a step or two, or hold odd values."""
    rng, whole = np.random.default_rng(seed), usual_samples()
    lost, steps = (
        set(rng.choice(["value", "value_target", "advantage", "log_ratio", "log_prob", "update"], 2)),
        rng.integers(1, 4),
    )
    odd, where = (
        rng.choice([0, np.nan, np.inf, 1e30]),
        rng.choice(["rollout", "minibatches", "steps", "optimiser", "params"]),
    )
    damaged = []
    for sample in whole:
        parts = {
            part: dict(getattr(sample, part))
            for part in ("rollout", "minibatches", "steps", "optimiser", "params")
        }
        parts["rollout"] = {
            k: x[-steps:] if x.shape[:1] == (TIME,) and seed % 2 else x
            for k, x in parts["rollout"].items()
            if k not in lost
        }
        name = rng.choice(sorted(parts[where]))
        parts[where][name] = np.full_like(parts[where][name], odd)
        damaged.append(type(sample)(**vars(sample) | parts))
    assert {stage.status for stage in replayed(damaged)[1].values()} <= {"matches", "departs", "not judged"}


def test_a_monitor_forgets_the_runs_that_have_been_silent_longest():
    memories = Memories()
    memories.for_report("1:other seed", 1)
    for count in range(1, 200):
        for run in ("0:going", f"0:{count}"):
            memories.for_report(run, count).tick = count
    assert memories.saved().keys() == {"0:going", "1:other seed", *(f"0:{each}" for each in range(137, 200))}


def test_causes_come_before_what_follows_from_them():
    order = list(CONSEQUENCES)
    assert set(order) == set(AlarmName.__args__)
    assert all(order.index(cause) < order.index(each) for cause in order for each in CONSEQUENCES[cause])
