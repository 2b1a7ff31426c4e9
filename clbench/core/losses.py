"""The advantage actor-critic loss."""

from torch import Tensor


def actor_critic_loss(
    logits: Tensor,
    values: Tensor,
    actions: Tensor,
    returns: Tensor,
    *,
    value_weight: float,
    entropy_weight: float,
    mask: Tensor | None = None,
) -> Tensor:
    """Return the mean over steps of -A log pi(action) + value_weight A^2 / 2 - entropy_weight H.

    A is `returns - values`; the policy's term treats it as a constant. Masked steps add zero.
    These are equations 2 to 6 of Masse et al. 2018.
    """
    log_policy = logits.mT.log_softmax(-2)  # Along a short last axis, a softmax is slow.
    chosen = log_policy.gather(-2, actions.unsqueeze(-2)).squeeze(-2)
    entropy = -(log_policy.exp() * log_policy).sum(-2)
    advantage = returns.detach() - values
    losses = -advantage.detach() * chosen + value_weight * advantage**2 / 2
    losses = losses - entropy_weight * entropy
    return (losses if mask is None else losses * mask).mean()
