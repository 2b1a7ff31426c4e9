"""The Gymnasium side: vector environments whose images have their channels last."""

from collections.abc import Callable
from contextlib import closing
from functools import cache
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces, wrappers
from PIL import Image

from clbench import ClbenchError, stop_idle_threads

SIDE = 84

Env = gymnasium.Env[Any, Any]


def vector(time_limit: int, make: Callable[[], Env], copies: int) -> Any:
    return gymnasium.vector.SyncVectorEnv([lambda: wrappers.TimeLimit(make(), time_limit)] * copies)


def resized(image: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def atari(repeat: int, time_limit: int, game: str, copies: int) -> Any:
    """ALE's own vector environment: single colour frames, all 18 actions, and raw rewards."""
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv(
        game,
        copies,
        num_threads=torch.get_num_threads(),
        max_num_frames_per_episode=repeat * time_limit,
        full_action_space=True,
        grayscale=False,
        stack_num=1,
        frameskip=repeat,
        reward_clipping=False,
        use_fire_reset=False,
    )
    return _OneFrame(envs)


class _OneFrame(gymnasium.vector.VectorObservationWrapper):
    def step(self, actions: Any) -> Any:
        stop_idle_threads()  # The emulators need every core.
        return super().step(actions)

    def observations(self, observations: Any) -> Any:
        return observations[:, 0]


class MinAtarGame(Env):
    def __init__(self, name: str) -> None:
        from minatar import Environment

        self.game = Environment(name)
        self.observation_space = spaces.Box(0, 1, self.game.state_shape(), bool)
        self.action_space = spaces.Discrete(self.game.num_actions())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.game.seed(seed)
        self.game.reset()
        return self.game.state(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        reward, ended = self.game.act(int(action))
        return self.game.state(), reward, bool(ended), False, {}


def registered(name: str) -> Env:
    """Make an environment by id. Colour images become 84 x 84, and anything else a vector."""
    try:
        env = gymnasium.make(f"ale_py:{name}" if name.startswith("ALE/") else name)
    except (gymnasium.error.Error, ModuleNotFoundError) as problem:
        raise ClbenchError(f"Gymnasium can't make {name!r}: {problem}") from None
    if not isinstance(actions := env.action_space, spaces.Discrete):
        raise ClbenchError(
            f"{name} has the actions {actions}, and only discrete ones are supported."
        )
    env = wrappers.TransformAction(env, lambda a: a + actions.start, spaces.Discrete(actions.n))
    seen = env.observation_space
    if isinstance(seen, spaces.Box) and seen.dtype == np.uint8 and seen.shape[2:] == (3,):
        return wrappers.TransformObservation(
            env, resized, spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        )
    if not seen.is_np_flattenable:
        raise ClbenchError(f"{name}'s observations, {seen}, can't be made into a vector.")
    return wrappers.FlattenObservation(env)


@cache
def spaces_of(name: str) -> tuple[tuple[int, ...], int]:
    """Return an environment's observation shape and number of actions."""
    with closing(registered(name)) as env:
        return env.observation_space.shape or (), int(spaces.flatdim(env.action_space))
