from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from clbench import (
    Curriculum,
    Optimizer,
    OptimizerName,
    RMSProp,
    Scenario,
    Streams,
    Task,
    option,
    require_extra,
)
from clbench_scenarios.rl.network import ActorCritic, Convolution
from clbench_scenarios.rl.task import Arena, Game, Playing, Rules


@dataclass(frozen=True, kw_only=True)
class GameSequence(Scenario):
    """Actor-critic as in supplement C.2 of Schwarz et al. 2018, on the network of Mnih et al."""

    setting: Literal["task", "domain"] = "task"
    steps: int = option(31_250, "Updates per visit; each plays one unroll.", ge=1)
    batch_size: int = option(20, "Environments played side by side.", ge=1)
    optimizer: OptimizerName = "rmsprop"
    reset_optimizer: bool = False
    checkpoint_every: int = 500
    passes: int = option(5, "How often the stream goes through the games.", ge=1, le=1000)
    unroll: int = option(20, "Actions per environment and update.", ge=1)
    discount: float = option(0.99, "Gamma.", ge=0, le=1)
    value_weight: float = option(0.5, "The weight of the critic's loss.", ge=0)
    entropy_weight: float = option(0.01, "The weight of the policy's entropy.", ge=0)
    epsilon: float = option(0.1, "RMSProp's, inside the square root.", gt=0)
    episodes: int = option(20, "Episodes behind each score.", ge=1)
    time_limit: int = option(27_000, "The most actions in an episode.", ge=1)
    hidden: int = option(256, "Units in a dense layer.", ge=1)

    packages: ClassVar[dict[str, str]] = {}
    """What must be installed besides Gymnasium: distribution names, by module."""
    convolutions: ClassVar[Sequence[Convolution]] = ((16, 8, 4), (32, 4, 2))

    @abstractmethod
    def games(self) -> list[Game]: ...

    def observation_shape(self) -> tuple[int, ...]:
        """(channels, height, width) or (features,). A game with fewer of the first is padded."""
        return 3, 84, 84

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        packages = {"gymnasium": "gymnasium"} | self.packages
        for module in packages:
            require_extra("rl", module)
        rules = Rules(
            self.unroll, self.discount, self.value_weight, self.entropy_weight, self.episodes
        )
        arena, to_inputs = Arena(self.batch_size), partial(encode, self.observation_shape()[0])
        tasks = [Playing(game, arena, rules, to_inputs) for game in self.games()]
        # The games are code, so their package's version stands for the data.
        data = " ".join(f"{name} {version(name)}" for name in (self.packages or packages).values())
        return Curriculum(tasks, data, [*range(len(tasks))] * self.passes)

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        shape = self.observation_shape()
        actions = max(task.game.actions for task in tasks if isinstance(task, Playing))
        if len(shape) == 1:
            return ActorCritic(shape, (), [self.hidden] * 2, actions)
        return ActorCritic(shape, self.convolutions, [self.hidden], actions)

    def build_optimizer(self) -> Optimizer:
        if self.optimizer != "rmsprop":
            return super().build_optimizer()
        visits = 1 if self.reset_optimizer else self.passes * len(self.games())
        return RMSProp(self.learning_rate, epsilon=self.epsilon, annealed_over=visits * self.steps)


def encode(channels: int, observations: np.ndarray, device: torch.device) -> Tensor:
    """Put channels first and pad them with zeros. Images of bytes are scaled to [0, 1]."""
    x = torch.tensor(observations, device=device)
    x = x / 255 if x.dtype == torch.uint8 and x.ndim == 4 else x.float()
    return nn.functional.pad(x, (0, channels - x.shape[-1])).movedim(-1, 1)
