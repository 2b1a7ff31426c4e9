"""Reinforcement learning, on the real environments."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import learner_of, train

import clbench
from clbench import ClbenchError, Refused
from clbench_scenarios.rl import maze
from clbench_scenarios.rl.task import discounted_returns

gymnasium = pytest.importorskip("gymnasium")

TINY = {"steps": 2, "batch_size": 2, "unroll": 4, "episodes": 1, "time_limit": 6, "hidden": 20}


def test_returns_and_advantages_worked_by_hand():
    # The episode ends at step 1, the time limit falls at step 3, and the unroll stops after step 5.
    rewards = torch.tensor([1.0, 2, 0, 4, 1, 3])
    values = torch.tensor([10.0, 20, 30, 40, 50, 60, 70])
    steps = torch.arange(6)
    returns = discounted_returns(rewards, values[1:], steps == 1, steps == 3, 0.5)
    assert returns.tolist() == [1 + 2 / 2, 2, 29 / 2, 4 + 50 / 2, 1 + 38 / 2, 3 + 70 / 2]
    logits = torch.zeros(6, 2, requires_grad=True)
    options = {"value_weight": 0, "entropy_weight": 0}
    clbench.actor_critic_loss(logits, values[:-1], steps * 0, returns, **options).backward()
    advantages = torch.tensor([-8, -18, -15.5, -11, -30, -22])
    torch.testing.assert_close(logits.grad[:, 0], -advantages / 2 / 6)


class Clock(gymnasium.Env):
    """Shows the time, and pays 5 a step."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2, start=3)

    def __init__(self, ends_at):
        self.ends_at = ends_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action in (3, 4)
        self.time += 1
        return np.full(1, self.time, np.float32), 5.0, self.time == self.ends_at, False, {}


gymnasium.register("Ends-v0", Clock, kwargs={"ends_at": 2})
gymnasium.register("Endless-v0", Clock, kwargs={"ends_at": None})


@pytest.mark.parametrize(("name", "last"), [("Ends-v0", 1), ("Endless-v0", 1 + 0.5 * 20)])
def test_a_rollout_clips_bootstraps_at_a_time_limit_and_drops_resets(name, last):
    (task,) = learner_of(
        "finetune", "gym", TINY | {"envs": name, "time_limit": 2, "discount": 0.5}
    ).run.tasks

    def predict(x):
        return torch.cat([0 * x, 0 * x, 10 * x], 1)

    batch = task.sample(2, torch.Generator().manual_seed(0), predict)
    assert batch.x[::2, 0].tolist() == [0, 1, 2, 0]
    assert batch.mask[::2].tolist() == [True, True, False, True]
    assert batch.returns[batch.mask][::2].tolist() == [1 + 0.5 * last, last, 1 + 0.5 * 10]
    assert task.score(predict, torch.Generator().manual_seed(0)) == {"episode_return": 10}


def test_rmsprop_has_its_epsilon_inside_the_root_and_anneals_over_the_stream():
    rule = learner_of("finetune", "atari6").run.scenario.build_optimizer()
    assert rule.annealed_over * 20 * 20 * 4 == 30 * 50_000_000
    change = rule.change(None, torch.tensor(3.0), [torch.tensor(0.0)], rule.annealed_over // 2 + 1)
    assert change.item() == pytest.approx(-0.0003 * 3 / (0.09 + 0.1) ** 0.5)


@pytest.mark.parametrize(
    "strategy", ["ewc", "ewc-multi", "online-ewc", "xdg+si", "progressive", "progress-compress"]
)
def test_the_strategies_keep_the_contract_on_minatar(strategy):
    examples = {f"{strategy}.examples": 8} if "ewc" in strategy or "compress" in strategy else {}
    clbench.check(strategy, scenario="minatar", settings=TINY | examples)


@pytest.mark.parametrize("strategy", ["replay", "agem", "joint"])
def test_what_would_be_off_policy_is_refused(strategy):
    with pytest.raises(Refused, match=r"policy|rewards"):
        learner_of(strategy, "minatar")


@pytest.mark.parametrize(("scenario", "games"), [("atari6", 6), ("mazes8", 8)])
def test_the_large_scenarios_run_end_to_end(run, scenario, games, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    settings = TINY | {"passes": 1, "full_row_every": 8, "progress-compress.examples": 8}
    result = run("progress-compress", scenario, settings)
    assert result.matrix.iloc[-1].notna().tolist() == [True] * games
    assert (result.record["measures"], result.record["frames_per_step"]) == (["episode_return"], 32)
    assert sorted(path.name for path in Path().iterdir()) == ["results"]


def test_a_maze_can_be_walked_to_its_goal():
    from vizdoom import GameVariable

    from clbench_scenarios.rl.doom import DoomMaze

    assert len({frozenset(maze.layout(number)) for number in range(8)}) == 8
    cells, route = maze.layout(0), []
    for cell in cells:  # Depth first, stepping back where the carving did.
        while route and abs(cell[0] - route[-1][0]) + abs(cell[1] - route[-1][1]) > 1:
            route.pop()
        route.append(cell)
    with DoomMaze(0, 2) as env:
        first, rewards, arrived = env.reset(seed=0)[0], [], False
        while not arrived and len(rewards) < 2000:
            x, y, angle = map(
                env.game.get_game_variable,
                (GameVariable.POSITION_X, GameVariable.POSITION_Y, GameVariable.ANGLE),
            )
            way = complex(route[0][0] + 0.5, route[0][1] + 0.5) * maze.CELL - complex(x, y)
            route = route[1:] if abs(way) < 25 and len(route) > 1 else route
            turn = (np.angle(way, deg=True) - angle + 180) % 360 - 180
            view, reward, arrived, *_ = env.step(0 if abs(turn) < 8 else 2 if turn > 0 else 3)
            rewards.append(reward)
    assert (rewards[-1], 1 in rewards) == (10, True)
    assert first.std() > 10
    assert not np.array_equal(first, view)


def test_a_users_environments_may_differ_in_size_and_the_agent_learns(run):
    settings = {
        "envs": "CartPole-v1, FrozenLake-v1",
        "steps": 250,
        "hidden": 64,
        "learning_rate": 0.003,
        "episodes": 10,
    }
    result = run("finetune", "gym", settings)
    assert list(result.matrix) == ["CartPole-v1", "FrozenLake-v1"]
    assert result.matrix.iat[0, 0] > 3 * result.record["untrained"][0]
    for envs, message in [("Pendulum-v1", "discrete"), ("Cartpole-v1", "CartPole")]:
        with pytest.raises(ClbenchError, match=message):
            run("finetune", "gym", {"envs": envs})


def test_reports_normalise_each_game_before_averaging(cli, run):
    for strategy, rows in {"finetune": [[900, 5], [300, 11]], "si": [[500, 5], [500, 6]]}.items():
        result = run(strategy, "gym", TINY | {"curve_every": 1})
        record = result.record | {"untrained": [100, 1]}
        clbench.results.write(result.folder, record, {"episode_return": rows})
    assert "raw episode return" in cli("report results --out report").out
    means = pd.read_csv("report/report.csv").query("quantity == 'average_accuracy'")["mean"]
    assert means.tolist() == pytest.approx([(0.25 + 1) / 2, (0.5 + 0.5) / 2])
    assert Path("report/1-gym-games.png").exists()


@pytest.mark.parametrize("scenario", ["minatar", "pdigits20"])
def test_compression_has_the_scale_of_the_tasks_loss(scenario):
    """A game sums its loss over the batch, and a classification takes the mean."""
    learner = learner_of("progress-compress", scenario, TINY if scenario == "minatar" else {})
    run, task = learner.run, learner.run.tasks[0]
    _, compress = learner.strategies["progress-compress"].phases(run, task)
    step = clbench.Step(run.model, compress, 0, torch.Generator().manual_seed(0))
    with clbench.inference(run.model):
        found = step.loss.value
        teacher = task.logits(run.model(step.batch.x, 0, "progress"))
    p, q = ((logits / 2).softmax(-1) for logits in (teacher, task.logits(step.outputs)))
    each = 2**2 * (p * (p / q).log()).sum(-1)
    torch.testing.assert_close(found, each.sum() if scenario == "minatar" else each.mean())


def test_rmsprop_starts_from_a_mean_square_of_one():
    learner = learner_of("finetune", "gym", TINY | {"steps": 1})
    moved = train(learner, 1).traces[0].displacement["network.layers.output.bias"]
    # From zero, any first step would be ten times the learning rate.
    assert 0 < moved[0].abs() < 5 * learner.run.scenario.learning_rate
