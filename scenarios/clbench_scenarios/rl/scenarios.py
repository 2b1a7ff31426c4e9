from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from clbench import ClbenchError, option, unknown
from clbench_scenarios.rl.base import GameSequence
from clbench_scenarios.rl.task import Game

ACTION_REPEAT = 4
ATARI_GAMES = ("space_invaders", "krull", "beam_rider", "hero", "star_gunner", "ms_pacman")
MINATAR_CHANNELS = {"breakout": 4, "space_invaders": 6, "seaquest": 10, "asterix": 4, "freeway": 7}

Names = str | tuple[str, ...]


def _names(given: Names) -> list[str]:
    return [name.strip() for name in (given.split(",") if isinstance(given, str) else given)]


def _environments() -> Any:
    """Import Gymnasium only to play, so that these scenarios can be listed without it."""
    from clbench_scenarios.rl import environments

    return environments


@dataclass(frozen=True, kw_only=True)
class Atari6(GameSequence):
    """Six Atari games, five times over at 50 million frames each, as in Schwarz et al. 2018."""

    learning_rate: float = 0.0006

    packages: ClassVar = {"ale_py": "ale-py"}

    def games(self) -> list[Game]:
        make = partial(_environments().atari, ACTION_REPEAT, self.time_limit)
        return [Game(name, partial(make, name), 18, ACTION_REPEAT) for name in ATARI_GAMES]


@dataclass(frozen=True, kw_only=True)
class Mazes8(GameSequence):
    """Eight fixed first-person mazes, in ViZDoom where Schwarz et al. 2018 used DeepMind Lab."""

    learning_rate: float = 0.004
    entropy_weight: float = 0.003
    time_limit: int = 525

    packages: ClassVar = {"vizdoom": "vizdoom"}

    def games(self) -> list[Game]:
        from clbench_scenarios.rl.doom import MOVES, DoomMaze

        make = partial(_environments().vector, self.time_limit)
        mazes = [partial(DoomMaze, number, ACTION_REPEAT) for number in range(8)]
        return [
            Game(f"maze_{number}", partial(make, maze), len(MOVES), ACTION_REPEAT)
            for number, maze in enumerate(mazes, start=1)
        ]


@dataclass(frozen=True, kw_only=True)
class MinAtar(GameSequence):
    """MinAtar's five 10 x 10 games in turn (Young and Tian 2019), small enough for a laptop."""

    steps: int = 2500
    unroll: int = 5
    learning_rate: float = 0.01
    epsilon: float = 1e-6
    reset_optimizer: bool = True
    passes: int = 1
    time_limit: int = 2500
    titles: Names = option(",".join(MINATAR_CHANNELS), "The games, separated by commas.")

    card = Path(__file__).with_name("minatar.toml")
    packages: ClassVar = {"minatar": "MinAtar"}
    convolutions = ((32, 3, 1),)

    def __post_init__(self) -> None:
        if strangers := [name for name in _names(self.titles) if name not in MINATAR_CHANNELS]:
            raise unknown("MinAtar game", strangers[0], MINATAR_CHANNELS)

    def observation_shape(self) -> tuple[int, ...]:
        return max(MINATAR_CHANNELS.values()), 10, 10

    def games(self) -> list[Game]:
        own = _environments()
        make = partial(own.vector, self.time_limit)
        return [
            Game(name, partial(make, partial(own.MinAtarGame, name)), 6)
            for name in _names(self.titles)
        ]


@dataclass(frozen=True, kw_only=True)
class GymSequence(GameSequence):
    """Your own list of Gymnasium environments, with discrete actions."""

    steps: int = 1000
    learning_rate: float = 0.001
    epsilon: float = 1e-6
    reset_optimizer: bool = True
    passes: int = 1
    time_limit: int = 10_000
    envs: Names = option("CartPole-v1,Acrobot-v1", "Environment ids, separated by commas.")

    def observation_shape(self) -> tuple[int, ...]:
        shapes = [_environments().spaces_of(name)[0] for name in _names(self.envs)]
        if len({len(shape) for shape in shapes}) > 1:
            raise ClbenchError("One network can't take both images and vectors. Choose one kind.")
        return max(shape[-1] for shape in shapes), *shapes[0][:-1]

    def games(self) -> list[Game]:
        own = _environments()
        make = partial(own.vector, self.time_limit)
        return [
            Game(name, partial(make, partial(own.registered, name)), own.spaces_of(name)[1])
            for name in _names(self.envs)
        ]
