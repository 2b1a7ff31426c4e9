from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from clbench import (
    Batch,
    Curriculum,
    Loss,
    Phase,
    Predict,
    Step,
    Streams,
    Task,
    actor_critic_loss,
    option,
)
from clbench_scenarios.cognitive.families import TASKS
from clbench_scenarios.cognitive.supervised import SCORED_TRIALS, Cognitive20, CognitiveTask
from clbench_scenarios.cognitive.trials import FIXATE

RIGHT, WRONG_DIRECTION, BROKE_FIXATION, NO_RESPONSE = 1.0, -0.01, -1.0, -1.0

_WINDOW = 2000
_STEPS_BETWEEN_CHECKS = 100
_MASTERED = 0.985
_GOOD_ENOUGH, _PATIENCE = 0.96, 25_000


def play(actions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each step's reward, and whether the trial is on. Its first reward ends a trial."""
    assert batch.mask is not None
    due, responded = batch.y != FIXATE, actions != FIXATE
    answer = torch.where(actions == batch.y, RIGHT, WRONG_DIRECTION)
    rewards = torch.where(due, answer, BROKE_FIXATION) * responded
    at_the_end = torch.where(due[:, -1], NO_RESPONSE, RIGHT)
    rewards[:, -1] = torch.where(responded[:, -1], rewards[:, -1], at_the_end)
    ends = (rewards != 0) & batch.mask
    playing = (ends.cumsum(1) == ends) & batch.mask
    return rewards * playing, playing


def choose(logits: Tensor, draws: Tensor) -> Tensor:
    """Sample actions from uniform draws, by inverting the cumulative distribution."""
    below = logits.detach().mT.softmax(1).cumsum(1)[:, :-1]
    return (below < draws[:, None]).sum(1)


@dataclass(kw_only=True)
class Unplayed(Batch):
    draws: Tensor
    """For each time step, the uniform number that will decide the action."""


@dataclass
class Played(Loss):
    won: Tensor | None = None


@dataclass(eq=False)
class RewardedTask(CognitiveTask):
    """Actor-critic. Inputs don't depend on actions, so one forward pass plays whole trials."""

    scenario: "Cognitive20RL"

    rewarded = True

    def sample(self, size: int, generator: torch.Generator, predict: Predict) -> Unplayed:
        trials = super().sample(size, generator, predict)
        draws = torch.rand(trials.y.shape, generator=generator, device=generator.device)
        return Unplayed(trials.x, trials.y, trials.mask, draws=draws)

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs[..., :-1]

    def loss(self, outputs: Tensor, batch: Batch) -> Loss:
        logits, values = self.logits(outputs), outputs[..., -1]
        assert isinstance(batch, Unplayed)
        actions = choose(logits, batch.draws)
        rewards, playing = play(actions, batch)
        # A trial always ends by its last step, so nothing is read from the wrapped-around column.
        following = values.roll(-1, 1) * (rewards == 0)
        loss = actor_critic_loss(
            logits,
            values,
            actions,
            rewards + self.scenario.discount * following,  # (4)
            value_weight=self.scenario.value_weight,
            entropy_weight=self.scenario.entropy_weight,
            mask=playing,
        )
        return Played(loss, rewards.sum(1).mean(), (rewards == RIGHT).sum() / len(rewards))

    def score(self, predict: Predict, generator: torch.Generator) -> dict[str, float]:
        """The share of trials that earn the full reward, with sampled actions."""
        batch = self.sample(SCORED_TRIALS, generator, predict)
        logits = torch.cat([self.logits(predict(x)) for x in batch.x.split(256)])
        actions = choose(logits, batch.draws)
        return {"accuracy": int((play(actions, batch)[0] == RIGHT).sum()) / SCORED_TRIALS}


@dataclass(frozen=True, kw_only=True)
class Cognitive20RL(Cognitive20):
    """The 20 cognitive tasks, learned from rewards by actor-critic."""

    steps: int = option(50_000, "The most batches per task; mastering it ends it sooner.", ge=1)
    learning_rate: float = 0.0005
    discount: float = option(0.0, "Gamma.", ge=0, le=1)
    value_weight: float = option(0.09, "Beta, the weight of the critic's loss.", ge=0)
    entropy_weight: float = option(0.009, "Alpha, the weight of the policy's entropy.", ge=0)

    card = Path(__file__).with_name("cognitive20-rl.toml")

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        tasks = [RewardedTask(*item, self.trials, self) for item in TASKS.items()]
        return Curriculum(tasks, "generated")

    def phase(self, task: Task) -> Phase:
        return replace(super().phase(task), until=mastery(), until_every=_STEPS_BETWEEN_CHECKS)


def mastery() -> Callable[[Step], bool]:
    """Return a rule that ends a task once its recent batches are accurate enough."""
    recent: deque[float] = deque(maxlen=_WINDOW)

    def mastered(step: Step) -> bool:
        if isinstance(step.recent, Played) and step.recent.won is not None:
            recent.extend(step.recent.won.tolist())
        bar = _GOOD_ENOUGH if step.index >= _PATIENCE else _MASTERED
        return len(recent) == _WINDOW and sum(recent) / _WINDOW > bar

    return mastered
