"""Whether each loss is what its samples say that it should be, by the minibatches' votes."""

from rollscope.callbacks.health.audits.audit import PASSED, Audit, Sums, Verdict, failed, undecided
from rollscope.callbacks.health.audits.targets import TARGETS
from rollscope.callbacks.health.audits.votes import VOTES

_LEAST_VOTES = 6


def _share(votes: Sums, some: str, of: str, least: float = _LEAST_VOTES) -> float:
    """It is 0 while there are too few votes."""
    return votes[some] / votes[of] if votes.get(some, 0) >= least else 0


def _won(votes: Sums, name: str) -> float:
    return share if (share := _share(votes, f"{name}_wins", f"{name}_contests")) > 0.5 else 0


def _fault_in_pairing(votes: Sums, targets: Sums) -> str:
    if not (products := targets.get("products")):
        return ""
    gap, advantage, one = products.terms("gap", "advantage", "one")
    if products.square(products.fit(gap, advantage, one)[1]) > 0.1 * products.variance(gap):
        return ""  # in the rollout too, the targets are not made of the advantages
    fix = "Flatten and shuffle every array of the batch in the same way."
    if (share := _share(votes, "stray_advantages", "pairings", least=1.1)) > 0.8:
        return (
            f"The advantages in the loss belong to other samples: in {share:.0%} of the first minibatches, "
            "their correlation with target − value was under 0.5, and in the rollout it is above 0.95. "
            f"{fix}"
        )
    if (share := _share(votes, "stray_targets", "pairings", least=2)) > 0.8:
        return (
            f"The advantages and targets in the loss belong to other samples than the observations: in "
            f"{share:.0%} of the first minibatches, the targets owe nothing to the critic's values. {fix}"
        )
    return ""


def _judge_actor(votes: Sums, targets: Sums) -> Verdict:
    if "moved" not in votes:
        return undecided("log_ratio and advantage differ in size")
    if fault := _fault_in_pairing(votes, targets):
        return failed(fault)
    against = votes["against"] / (votes["gentle"] or 1)
    # A loop that only logs the objective in place of its loss still moves the right way.
    if _share(votes, "flipped", "moved") > 0.5 and (against > 0.3 or not votes["gentle"]):
        return failed(
            f"The actor's loss has the wrong sign: it was the clipped objective itself in "
            f"{votes['flipped']:.0f} minibatches, so the optimiser makes good actions rarer. Minimise the "
            "negative of the objective."
        )
    if share := _won(votes, "maximum"):
        return failed(
            f"The actor's loss takes the maximum of the clipped and the plain objective, as {share:.0%} of "
            "the clipped minibatches show, so nothing limits a step. Take the minimum, and then negate it."
        )
    if (share := _share(votes, "crossed", "moved")) > 0.5:
        return failed(
            f"The actor's loss pairs every ratio with every advantage in {share:.0%} of the minibatches, as "
            "when shapes (n,) and (n, 1) broadcast to (n, n). Give both the same shape."
        )
    if _share(votes, "clearly_against", "clear", least=10) > 0.95 and against > 0.8:
        return failed(
            f"In {against:.0%} of the minibatches, actions with higher advantages had become less likely. "
            "Check the sign with which the actor's loss enters the total, and that of the advantages."
        )
    return PASSED if votes["moved"] else undecided("the policy does not move within an update")


def _judge_critic(votes: Sums) -> Verdict:
    if "critic_wins" not in votes:
        return undecided("no loss is named critic")
    if share := _won(votes, "critic"):
        return failed(
            f"The critic's loss follows Var(value) + Var(target) + bias², and not the mean squared error, in "
            f"{share:.0%} of the minibatches. Shapes (n,) and (n, 1) broadcast to (n, n), so the critic "
            "learns only the mean. Squeeze the value's last axis."
        )
    return PASSED


def _judge_entropy(votes: Sums) -> Verdict:
    if "penalties" not in votes:
        return undecided("no loss is named regularization")
    if _share(votes, "penalties", "entropy_changes") > 0.5:
        return failed(
            f"The regularization loss is +{votes['penalty'] / votes['penalties']:.3g} × the entropy, so "
            "minimising it takes exploration away. Subtract the entropy, and log the term as it is added."
        )
    return PASSED


ACTOR_LOSS_MISMATCH = Audit(
    "actor_loss_mismatch", ("minibatch.log_ratio", "minibatch.advantage"), (VOTES, TARGETS), _judge_actor
)
CRITIC_LOSS_MISMATCH = Audit(
    "critic_loss_mismatch",
    ("minibatch.losses", "minibatch.value", "minibatch.value_target"),
    (VOTES,),
    _judge_critic,
)
ENTROPY_SIGN = Audit("entropy_sign", ("minibatch.losses", "minibatch.entropy"), (VOTES,), _judge_entropy)
