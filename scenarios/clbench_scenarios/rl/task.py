"""One actor-critic task over a Gymnasium vector environment."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clbench import Batch, Loss, Predict, Task, actor_critic_loss


@dataclass(frozen=True)
class Game:
    name: str
    make: Callable[[int], Any]
    """Returns so many copies as a vector environment that resets on the step after an end."""
    actions: int
    frames_per_action: int = 1


@dataclass(frozen=True)
class Rules:
    unroll: int
    discount: float
    value_weight: float
    entropy_weight: float
    episodes: int


@dataclass(kw_only=True)
class Rollout(Batch):
    """Transitions, flat. `y` has the actions, and `mask` drops the steps that only reset."""

    returns: Tensor
    rewards: Tensor


def discounted_returns(
    rewards: Tensor, next_values: Tensor, terminated: Tensor, truncated: Tensor, discount: float
) -> Tensor:
    """Return n-step returns, with time on the first axis.

    Nothing follows a terminal step. After a time limit or the unroll's end, the critic's value
    of the state that was reached stands in for the rest.
    """
    returns, following = torch.empty_like(next_values), next_values[-1]
    for t in reversed(range(len(rewards))):
        following = torch.where(truncated[t], next_values[t], following) * ~terminated[t]
        returns[t] = following = rewards[t] + discount * following
    return returns


class Arena:
    """The environments being trained in. Tasks share one, so only one set is ever open."""

    def __init__(self, copies: int) -> None:
        self.copies = copies
        self.game: Game | None = None
        self.stream: torch.Generator | None = None
        self.close: Callable[[], object] = lambda: None

    def enter(self, game: Game, stream: torch.Generator) -> None:
        """A new stream starts new episodes, so that nothing depends on what was played before."""
        if game is not self.game or stream is not self.stream:
            self.close()
            self.game, self.stream, self.envs = game, stream, game.make(self.copies)
            self.close = weakref.finalize(self, self.envs.close)
            self.observations = _reset(self.envs, stream)
            self.resetting = np.zeros(self.copies, bool)


@dataclass(eq=False)
class Playing(Task):
    """The network's last output is the value; the game's actions are its first ones."""

    game: Game
    arena: Arena
    rules: Rules
    encode: Callable[[np.ndarray, torch.device], Tensor]

    rewarded = summed = True

    def __post_init__(self) -> None:
        self.name = self.game.name
        self.frames_per_step = self.arena.copies * self.rules.unroll * self.game.frames_per_action

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs[..., : self.game.actions]

    def _choose(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        # A diverged policy plays on, so that the engine can report it and name the task.
        policy = self.logits(outputs).softmax(-1).nan_to_num(1.0)
        return torch.multinomial(policy, 1, generator=generator)[:, 0]

    @torch.no_grad()
    def sample(self, size: int, generator: torch.Generator, predict: Predict) -> Rollout:
        """Play one unroll in every environment. That, and not `size`, sets the batch's size."""
        arena, device, steps, values = self.arena, generator.device, [], []
        arena.enter(self.game, generator)
        for _ in range(self.rules.unroll):
            x, real = self.encode(arena.observations, device), ~arena.resetting
            actions = self._choose(outputs := predict(x), generator)
            arena.observations, *ends, _ = arena.envs.step(actions.cpu().numpy())
            arena.resetting = ends[1] | ends[2]
            steps.append((x, actions, *(torch.tensor(a, device=device) for a in (real, *ends))))
            values.append(outputs[:, -1])
        values.append(predict(self.encode(arena.observations, device))[:, -1])
        x, actions, mask, rewards, terminated, truncated = map(
            torch.stack, zip(*steps, strict=True)
        )
        clipped, next_values = rewards.clamp(-1, 1).to(values[0].dtype), torch.stack(values[1:])
        returns = discounted_returns(
            clipped, next_values, terminated, truncated, self.rules.discount
        )
        x, actions, mask, returns = (part.flatten(0, 1) for part in (x, actions, mask, returns))
        return Rollout(x, actions, mask, returns=returns, rewards=clipped.flatten())

    def loss(self, outputs: Tensor, batch: Batch) -> Loss:
        assert isinstance(batch, Rollout)
        mean = actor_critic_loss(
            self.logits(outputs),
            outputs[:, -1],
            batch.y,
            batch.returns,
            value_weight=self.rules.value_weight,
            entropy_weight=self.rules.entropy_weight,
            mask=batch.mask,
        )
        # Summed over the batch: the scale at which an epsilon of 0.1 leaves RMSProp adaptive.
        return Loss(mean * len(outputs), batch.rewards.mean())

    def score(self, predict: Predict, generator: torch.Generator) -> dict[str, float]:
        """Average each copy's first episode, unclipped. The first to end would be the shortest."""
        envs = self.game.make(self.rules.episodes)
        try:
            observations = _reset(envs, generator)
            totals, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
            while playing.any():
                actions = self._choose(
                    predict(self.encode(observations, generator.device)), generator
                )
                observations, rewards, terminated, truncated, _ = envs.step(actions.cpu().numpy())
                totals += rewards * playing
                playing &= ~(terminated | truncated)
        finally:
            envs.close()
        return {"episode_return": float(totals.mean())}


def _reset(envs: Any, generator: torch.Generator) -> np.ndarray:
    seed = int(torch.randint(2**30, (), generator=generator, device=generator.device))
    return envs.reset(seed=seed)[0]
