"""A maze in ViZDoom, whose software renderer needs no screen."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import vizdoom
from gymnasium import spaces

from clbench_scenarios.rl.environments import SIDE, Env, resized
from clbench_scenarios.rl.maze import wad

MOVES = ("MOVE_FORWARD", "MOVE_BACKWARD", "TURN_LEFT", "TURN_RIGHT")
APPLE_REWARD, GOAL_REWARD = 1.0, 10.0

_ARMOUR_OF_THE_GOAL = 100


class DoomMaze(Env):
    """Each apple is worth 1. The goal is worth 10, and ends the episode."""

    def __init__(self, number: int, repeat: int) -> None:
        self.observation_space = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.action_space, self.repeat = spaces.Discrete(len(MOVES)), repeat
        self.folder = tempfile.TemporaryDirectory(prefix="clbench-")
        Path(self.folder.name, "maze.wad").write_bytes(wad(number))
        self.game = game = vizdoom.DoomGame()
        game.set_doom_scenario_path(str(Path(self.folder.name, "maze.wad")))
        game.set_available_buttons([getattr(vizdoom.Button, move) for move in MOVES])
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.set_window_visible(False)
        game.set_render_weapon(False)
        game.set_doom_skill(3)
        with contextlib.chdir(self.folder.name):  # The engine writes files where it starts.
            game.init()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.game.set_seed(seed)
        self.game.new_episode()
        self.apples = 0.0
        return self._view(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        self.game.make_action([int(move == action) for move in range(len(MOVES))], self.repeat)
        before, self.apples = (
            self.apples,
            self.game.get_game_variable(vizdoom.GameVariable.ITEMCOUNT),
        )
        arrived = self.game.get_game_variable(vizdoom.GameVariable.ARMOR) >= _ARMOUR_OF_THE_GOAL
        reward = APPLE_REWARD * (self.apples - before) + GOAL_REWARD * arrived
        return self._view(), reward, arrived, False, {}

    def _view(self) -> np.ndarray:
        return resized(self.game.get_state().screen_buffer)

    def close(self) -> None:
        self.game.close()
        self.folder.cleanup()
