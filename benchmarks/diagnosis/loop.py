"""A plain PPO loop with a switch for each bug and each healthy variation.

Switches are traced, so one compiled program runs every case. `on(name, changed, usual)` picks a side.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks.diagnosis.cases import SWITCHES
from rollscope import Minibatch, Rollout

ENVS, STEPS, EPOCHS, MINIBATCHES, WIDTH, CLIP = 16, 64, 4, 4, 32, 0.2
ADAM = optax.chain(optax.clip_by_global_norm(0.5), optax.scale_by_adam(eps=1e-5))
HALF_LOG_TWO_PI = 0.9189385


def standardised(values):
    return (values - values.mean()) / (values.std() + 1e-8)


class Loop:
    def __init__(self, env, switches, updates):
        self.env, self.switches, self.updates = env, switches, updates

    def on(self, name, changed, usual):
        return jax.tree.map(partial(jnp.where, self.switches[SWITCHES.index(name)]), changed, usual)

    def first_of(self, usual, **changed):
        for name, value in changed.items():
            usual = self.on(name, value, usual)
        return usual

    def if_on(self, name, compute):
        """A number that is too dear to compute while its switch is off."""
        return lax.cond(self.switches[SWITCHES.index(name)], compute, lambda: 0.0)

    def start(self, key):
        key, env_key, *keys = jax.random.split(key, 8)
        state = jax.vmap(self.env.reset)(jax.random.split(env_key, ENVS))

        def network(keys, outputs, last_scale):
            sizes, scales = (state.shape[1], WIDTH, WIDTH, outputs), (1.4, 1.4, last_scale)
            return [
                {
                    "kernel": scale * jax.random.normal(key, shape) / shape[0] ** 0.5,
                    "bias": jnp.zeros(shape[1]),
                }
                for key, scale, *shape in zip(keys, scales, sizes, sizes[1:], strict=False)
            ]

        params = {
            "actor": network(keys[:3], self.env.actions, self.on("bold_first_policy", 1.0, 0.01)),
            "critic": network(keys[3:], 1, 0.01 if self.env.masks else 1.0),
        }
        if self.env.continuous:
            params["log_std"] = jnp.zeros(self.env.actions)
        return {
            "key": key,
            "first_key": key,
            "params": params,
            "optimizer": ADAM.init(params),
            "state": state,
            "first_state": state,
            "reset_state": state,
            "elapsed": jnp.zeros(ENVS, int),
            "over": jnp.zeros(ENVS, bool),
            "action": jnp.zeros((ENVS, self.env.actions)) if self.env.continuous else jnp.zeros(ENVS, int),
            "returns": jnp.zeros(ENVS),
            "moments": jnp.array([1e-4, 0.0, 1e-4]),
        }

    def seen(self, run, state):
        scales = jnp.ones(state.shape[-1]).at[0].set(1000.0)
        return self.first_of(
            state,
            frozen_observation=run["first_state"],
            observation_kept_from_reset=run["reset_state"],
            one_huge_dimension=state * scales,
            normalised_input=state * scales,
            one_constant_dimension=state.at[:, 0].set(1.0),
        )

    def rounded(self, x):
        """As a GPU or a TPU rounds the inputs of a matrix product."""
        tf32, bfloat16 = lax.reduce_precision(x, 8, 10), lax.reduce_precision(x, 8, 7)
        return self.first_of(x, learning_in_tf32=tf32, learning_in_bfloat16=bfloat16)

    def predict(self, params, obs, allowed, rounded=lambda x: x):
        """The policy's logits or means, the value, and the hidden layers."""
        inputs, hidden = self.on("normalised_input", obs.at[..., 0].divide(1000), obs), {}

        def forward(name):
            x = inputs
            for index, layer in enumerate(params[name]):
                if index == 0:
                    layer = self.on("frozen_layers", lax.stop_gradient(layer), layer)
                x = rounded(x) @ rounded(layer["kernel"]) + layer["bias"]
                x = self.on("bfloat16", lax.reduce_precision(x, 8, 7), x)
                if index < 2:
                    x = self.first_of(jnp.tanh(x), relu=jax.nn.relu(x), dead_relus=jax.nn.relu(x - 20))
                    hidden[f"{name}/{index}"] = x
            return self.on(f"{name}_cut_off", lax.stop_gradient(x), x)

        outputs = forward("actor")
        outputs = self.on("probabilities_as_logits", jax.nn.softmax(outputs), outputs)
        return jnp.where(allowed, outputs, -1e9), forward("critic")[..., 0], hidden

    def judge(self, params, outputs, action):
        """The log-probability and the entropy."""
        if not self.env.continuous:
            logs = jax.nn.log_softmax(outputs)
            return (logs * jax.nn.one_hot(action, self.env.actions)).sum(-1), -(jnp.exp(logs) * logs).sum(-1)
        log_std = params["log_std"]
        each = -jnp.square((action - outputs) / jnp.exp(log_std)) / 2 - log_std - HALF_LOG_TWO_PI
        squash = 2 * (jnp.log(2.0) - action - jax.nn.softplus(-2 * action))
        log_prob = self.first_of(
            each.sum(-1), log_prob_averaged=each.mean(-1), squashed_actions=(each - squash).sum(-1)
        )
        return log_prob, jnp.full(log_prob.shape, (log_std + HALF_LOG_TWO_PI + 0.5).sum())

    def sample(self, params, outputs, key):
        noise = (jax.random.normal if self.env.continuous else jax.random.gumbel)(key, outputs.shape)
        noise = self.first_of(
            noise,
            one_key_for_all_envs=jnp.broadcast_to(noise[:1], noise.shape),
            one_key_for_all_devices=jnp.tile(noise[: ENVS // 2], (2, 1)),
            actions_not_sampled=0 * noise,
        )
        if self.env.continuous:
            return outputs + jnp.exp(params["log_std"]) * noise
        return (outputs + noise).argmax(-1)

    def act(self, run, key):
        env, params, state = self.env, run["params"], run["state"]
        act_key, other_key, reset_key = jax.random.split(key, 3)
        obs, allowed = self.seen(run, state), jax.vmap(env.allowed)(state)
        outputs, value, _ = self.predict(params, obs, allowed)
        action = applied = self.sample(params, outputs, act_key)
        if env.continuous:
            action = self.on("log_prob_of_clipped_action", jnp.clip(action, -1, 1), action)
            applied = self.on("squashed_actions", jnp.tanh(action), action)
        applied = self.first_of(
            applied,
            env_gets_a_second_sample=self.sample(params, outputs, other_key),
            env_gets_zeros=0 * action,
            actions_a_step_late=run["action"],
        )
        state, reward, terminated = jax.vmap(env.step)(state, applied)
        elapsed = run["elapsed"] + 1
        terminated |= self.on("no_reset", run["over"], False)
        truncated = (elapsed >= env.time_limit) & ~terminated
        over = terminated | truncated
        step = {
            "obs": obs,
            "allowed": allowed,
            "action": action,
            "log_prob": self.judge(params, outputs, action)[0],
            "value": value,
            "final_value": self.predict(params, self.seen(run, state), allowed)[1],
            "reward": self.first_of(reward, no_reward=0 * reward, huge_rewards=1e6 * reward),
            "terminated": terminated,
            "truncated": truncated,
        }

        # The running standard deviation of the discounted return, as in Gymnasium's wrapper.
        returns = 0.99 * run["returns"] + reward
        moments = run["moments"] + jnp.array([ENVS, returns.sum(), jnp.square(returns).sum()])
        step["reward_std"] = jnp.sqrt(abs(moments[2] / moments[0] - (moments[1] / moments[0]) ** 2) + 1e-4)

        fresh = jax.vmap(env.reset)(jax.random.split(reset_key, ENVS))
        restarted = jnp.where(over[:, None], self.on("no_reset", run["state"], fresh), state)
        return {
            **run,
            "state": restarted,
            "reset_state": jnp.where(over[:, None], restarted, run["reset_state"]),
            "elapsed": jnp.where(over, 0, elapsed),
            "over": over,
            "action": action,
            "returns": jnp.where(over, 0, returns),
            "moments": moments,
        }, step

    def gamma(self):
        return self.first_of(0.99, low_gamma=0.9, gamma_of_one=1.0, gamma_and_lambda_swapped=0.95)

    def advantages(self, steps, last_value):
        gamma = self.gamma()
        decay = gamma * self.first_of(
            0.95, lambda_of_zero=0.0, lambda_of_one=1.0, gamma_and_lambda_swapped=0.99
        )
        reward, value, terminated, truncated = (
            steps[name] for name in ("reward", "value", "terminated", "truncated")
        )
        normalised = jnp.clip(reward / steps["reward_std"][:, None], -10, 10)
        reward = self.first_of(
            0.1 * reward,
            raw_rewards=reward,
            lagging_critic=reward,
            clipped_rewards=0.1 * jnp.clip(reward, -0.5, 0.5),
            normalised_rewards=normalised,
            normalised_rewards_logged=normalised,
            rewards_a_step_late=0.1 * jnp.roll(reward, 1, axis=0),
            rewards_a_step_early=0.1 * jnp.roll(reward, -1, axis=0),
        )
        following = jnp.concatenate([value[1:], self.on("no_last_bootstrap", 0.0, last_value)[None]])
        ended = terminated | truncated
        wrong_ends = {
            "ends_ignored": jnp.zeros_like(ended),
            "mask_a_step_late": jnp.roll(ended, 1, axis=0).at[0].set(False),
            "mask_a_step_early": jnp.roll(ended, -1, axis=0).at[-1].set(False),
        }
        bootstrap = self.first_of(
            jnp.where(terminated, 0, jnp.where(truncated, steps["final_value"], following)),
            bootstrap_from_reset=jnp.where(terminated, 0, following),
            terminal_not_masked=following,
            time_limit_as_terminal=jnp.where(ended, 0, following),
            truncation_folded=jnp.where(ended, 0, following),
            bootstrap_from_same_state=jnp.where(ended, 0, value),
            **{name: jnp.where(mask, 0, following) for name, mask in wrong_ends.items()},
        )
        errors = reward + gamma * bootstrap - value
        cuts = self.first_of(ended, trace_crosses_ends=jnp.zeros_like(ended), **wrong_ends)

        def scanned(errors, cuts, reverse=True):
            def discount(later, now):
                return (now[0] + decay * jnp.where(now[1], 0, later),) * 2

            return lax.scan(discount, jnp.zeros_like(errors[0]), (errors, cuts), reverse=reverse)[1]

        advantage = self.first_of(
            scanned(errors, cuts),
            scanned_forwards=scanned(errors, cuts, reverse=False),
            scanned_along_envs=scanned(errors.T, cuts.T).T,
        )
        target = value + self.first_of(
            advantage,
            targets_from_normalised=standardised(advantage),
            targets_without_value=advantage - value,
        )
        return self.on("advantage_negated", -advantage, advantage), target

    def loss(self, params, batch):
        outputs, value, _ = self.predict(params, batch["obs"], batch["allowed"], self.rounded)
        log_prob, entropy = self.judge(params, outputs, batch["action"])
        log_ratio = self.on("ratio_inverted", -1, 1) * (log_prob - batch["log_prob"])
        ratio, target = jnp.exp(log_ratio), batch["target"]
        advantage = self.on("raw_advantages", batch["advantage"], standardised(batch["advantage"]))

        def objective(ratio, pick=jnp.minimum):
            return pick(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage).mean()

        actor = self.first_of(
            -objective(ratio),
            actor_sign=objective(ratio),
            actor_takes_maximum=-objective(ratio, jnp.maximum),
            actor_broadcast=self.if_on("actor_broadcast", lambda: -objective(ratio[:, None])),
        )
        squares = jnp.square(value - target)
        clipped = jnp.square(batch["value"] + jnp.clip(value - batch["value"], -CLIP, CLIP) - target)
        critic = self.first_of(
            squares.mean() / 2,
            critic_broadcast=self.if_on(
                "critic_broadcast", lambda: jnp.square(value[:, None] - target).mean() / 2
            ),
            clipped_value_loss=jnp.maximum(squares, clipped).mean() / 2,
            weighted_value_loss=squares.mean() / 8,
            huber_value_loss=optax.huber_loss(value, target, delta=0.3).mean(),
        )
        bonus = self.first_of(-0.01, entropy_penalty=0.01, no_entropy_bonus=0.0) * entropy.mean()
        decay = 1e-3 * jnp.square(params["critic"][1]["kernel"]).sum()
        regularization = self.on("weight_penalty", decay, bonus)
        total = self.on("total_loss_sign", -actor, actor) + critic + regularization
        losses = {
            "actor": self.on("objective_logged", -actor, actor),
            "critic": critic,
            "regularization": regularization,
            "total": total,
        }
        optional = {"advantage": advantage, "log_prob": log_prob, "old_value": batch["value"]}
        return total, Minibatch(losses, log_ratio, CLIP, entropy, value, target, **optional)

    def learn(self, run, batch, key, update):
        rate = 2e-3 * self.first_of(
            1.0,
            annealed_rate=1 - update / self.updates,
            warm_up=jnp.minimum(update / 10, 1),
            low_rate=0.05,
            huge_rate=100.0,
            rate_annealed_by_minibatch=jnp.maximum(1 - update * EPOCHS * MINIBATCHES / self.updates, 0),
            negative_rate=-1.0,
        )

        def step(learner, picks):
            params, optimizer = learner
            minibatch = jax.tree.map(lambda leaf: leaf[picks], batch)
            others = jnp.roll(picks, 7)
            minibatch["advantage"] = self.first_of(
                minibatch["advantage"],
                advantages_shuffled_apart=batch["advantage"][others],
                flattened_in_another_order=batch["advantage"].reshape(STEPS, ENVS).T.ravel()[picks],
            )
            minibatch["target"] = self.on(
                "flattened_in_another_order",
                batch["target"].reshape(STEPS, ENVS).T.ravel()[picks],
                minibatch["target"],
            )
            grads, signals = jax.grad(self.loss, has_aux=True)(params, minibatch)
            updates, optimizer = ADAM.update(grads, optimizer)
            updates = jax.tree.map(lambda update: -rate * update, updates)
            slow = jax.tree.map(lambda update: 0.05 * update, updates["critic"])
            updates["critic"] = self.on("lagging_critic", slow, updates["critic"])
            params = self.first_of(
                optax.apply_updates(params, updates),
                updates_dropped=params,
                updates_subtracted=jax.tree.map(jnp.subtract, params, updates),
            )
            return (params, optimizer), signals.replace(grads=grads, updates=updates, learning_rate=rate)

        orders = jax.vmap(lambda key: jax.random.permutation(key, ENVS * STEPS))(
            jax.random.split(key, EPOCHS)
        )
        return lax.scan(step, (run["params"], run["optimizer"]), orders.reshape(EPOCHS * MINIBATCHES, -1))

    def update(self, run, update):
        """The next state of the run, and the signals for `monitored_scan`."""
        key, act_key, shuffle_key = jax.random.split(self.key_for_update(run), 3)
        keys = jax.random.key_data(jax.random.split(act_key, STEPS))
        keys = self.on("one_key_for_all_steps", jnp.broadcast_to(keys[:1], keys.shape), keys)
        run, steps = lax.scan(self.act, run, jax.random.wrap_key_data(keys))
        poisoned = (update == 3) & (jnp.arange(ENVS) == 5)
        steps["reward"] = self.on(
            "nan_reward", jnp.where(poisoned, jnp.nan, steps["reward"]), steps["reward"]
        )
        steps["log_prob"] = self.first_of(
            steps["log_prob"],
            log_probs_a_step_late=jnp.roll(steps["log_prob"], 1, axis=0),
            bfloat16=lax.reduce_precision(steps["log_prob"], 8, 7),
        )
        last_value = self.predict(run["params"], self.seen(run, run["state"]), True)[1]
        advantage, target = self.advantages(steps, last_value)
        learned = {name: steps[name] for name in ("obs", "allowed", "action", "log_prob", "value")}
        batch = {**learned, "advantage": advantage, "target": target}
        batch = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), batch)
        (params, optimizer), minibatches = self.learn(run, batch, shuffle_key, update)

        logits, _, hidden = self.predict(run["params"], batch["obs"][::8], batch["allowed"][::8])
        obs, floor = {"state": steps["obs"]}, self.on("infinite_masks", -jnp.inf, -1e9)
        if self.env.masks:
            obs["mask"] = jnp.where(steps["allowed"], 0, floor)
            hidden["logits"] = jnp.where(batch["allowed"][::8], logits, floor)
        normalised = jnp.clip(steps["reward"] / steps["reward_std"][:, None], -10, 10)
        folded = self.on("truncation_folded", True, False) | self.on(
            "truncation_folded_when_logged", True, False
        )
        running = 1 / steps["reward_std"][:, None]
        scale = self.first_of(
            0.1,
            raw_rewards=1.0,
            lagging_critic=1.0,
            normalised_rewards=running,
            normalised_rewards_logged=running,
        )
        bootstraps = self.on("truncation_folded", False, steps["truncated"])  # as in GAE
        bootstrap = self.gamma() * steps["final_value"] * bootstraps / scale
        rollout = Rollout(
            reward=self.first_of(
                steps["reward"],
                normalised_rewards_logged=normalised,
                bootstrap_in_reward=steps["reward"] + bootstrap,
            ),
            terminated=steps["terminated"] | (steps["truncated"] & folded),
            truncated=steps["truncated"] & ~folded,
            obs=obs,
            action=steps["action"],
            log_prob=steps["log_prob"],
            value=steps["value"],
            value_target=target,
            advantage=self.on("normalised_advantages_logged", standardised(advantage), advantage),
        )
        optimizer = self.on("optimiser_not_carried", run["optimizer"], optimizer)
        kept = self.on("params_not_carried", (run["params"], run["optimizer"]), (params, optimizer))
        signals = {"rollout": rollout, "minibatch": minibatches, "activations": hidden, "params": params}
        return {**run, "key": key, "params": kept[0], "optimizer": kept[1]}, signals

    def key_for_update(self, run):
        first, latest = (jax.random.key_data(run[name]) for name in ("first_key", "key"))
        return jax.random.wrap_key_data(self.on("one_key_for_all_updates", first, latest))
