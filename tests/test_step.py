"""What a step gives to terms and networks, and what it keeps from them."""

import random
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import CLOSE, Recorder, learner_of, same, train, train_together, weights
from test_capture import NETWORKS, InEpochs, assert_every_path_agrees
from torch import nn

import clbench
from clbench import Edit, Refused, Strategy
from clbench.engine.recorder import Kernel, record
from clbench.engine.replay import METHODS, replay_of
from clbench_strategies import hat

ENGINES = pytest.mark.parametrize("engine", ["auto", "reference"])
WEIGHT = "network.layers.hidden2.weight"


class Told(clbench.Network):
    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(64, 10), use

    def forward(self, x, context):
        return self.layer(x.flatten(1)) + self.use(context.task)


@pytest.mark.parametrize(
    "use",
    [
        lambda task: [0, 1, 2, 3][task],
        lambda task: torch.eye(10)[task],
        lambda task: torch.eye(10)[:, task],
        lambda task: {0: 0, 1: 1}.get(task, 2),
        lambda task: float(task == 1),
        lambda task: len(f"head{task}"),
        lambda task: 2 * task,
        lambda task: torch.arange(10) >= task,
        lambda task: torch.as_tensor(task),
    ],
)
def test_only_the_task_setting_tells_a_network_its_task_at_test_time(run, use):
    class Peeks(Strategy):
        def network(self, run):
            return Told(use)

    assert run(Peeks, tasks=1).complete
    with pytest.raises(Refused, match="only setting=task gives one"):
        run(Peeks, settings={"setting": "domain"})
    assert len(clbench.load_all("results/runs")) == 1


def test_gates_and_heads_are_no_way_round_that(run):
    class Undeclared(Strategy):
        def setup(self, run):
            run.model.attach("gates", clbench.FixedGates({"hidden1": torch.rand(4, 80) < 0.5}))

    with pytest.raises(Refused, match="task's id"):
        run(Undeclared, settings={"setting": "domain"})
    with pytest.raises(Refused, match="task's id"):
        clbench.Model(nn.Linear(3, 4), [range(2), range(2, 4)])(torch.ones(1, 3), None)


def scale_in_place(step):
    for parameter in step.model.parameters():
        parameter.grad.mul_(0.5)


def replace_grad(step):
    for parameter in step.model.parameters():
        parameter.grad = parameter.grad / 2


def replace_gradients(step):
    step.gradients = {name: gradient / 2 for name, gradient in step.gradients.items()}


@ENGINES
@pytest.mark.parametrize("halve", [scale_in_place, replace_grad, replace_gradients])
def test_in_an_edit_grad_is_the_gradient(halve, engine):
    class Halves(Strategy):
        def terms(self, run, phase):
            yield from [Edit(gradients=halve), Edit(gradients=scale_in_place)]

    edited, slower = (
        learner_of(s, settings={"optimizer": "sgd", "learning_rate": rate}, engine=engine)
        for s, rate in ((Halves, 0.4), ("finetune", 0.1))
    )
    train(edited, 1), train(slower, 1)
    torch.testing.assert_close(weights(edited), weights(slower), **CLOSE)
    assert all(parameter.grad is None for parameter in edited.run.model.parameters())


@ENGINES
def test_implicit_belongs_to_its_own_penalty(engine):
    class Both(Strategy):
        def terms(self, run, phase):
            ones = torch.ones(80, 80).double()
            yield clbench.Penalty({WEIGHT: ones}, 20, {WEIGHT: ones}, implicit=True)
            yield clbench.Penalty({WEIGHT: ones}, 3, {WEIGHT: -ones})

    settings = {"optimizer": "sgd", "learning_rate": 0.1, "steps": 1}
    free, held = (learner_of(s, settings=settings, engine=engine) for s in ("finetune", Both))
    start = weights(held)[WEIGHT]
    by_the_task, moved = (train(one, 1).traces[0].displacement[WEIGHT] for one in (free, held))
    pulls = 40 * (weights(held)[WEIGHT] - 1) + 6 * (start + 1)
    torch.testing.assert_close(moved, by_the_task - 0.1 * pulls)


def test_a_penalty_of_strength_zero_changes_no_bit():
    settings = {"optimizer": "sgd", "learning_rate": 0.3, "si.c": 0.5}
    off = settings | {"online-ewc.strength": 0, "online-ewc.examples": 4}
    learners = learner_of("si", settings=settings), learner_of("si+online-ewc", settings=off)
    assert same(*(train(learner, 2) and weights(learner) for learner in learners))


@ENGINES
def test_a_mask_holds_weights_still_under_momentum_and_decay(engine):
    free = torch.arange(6400).view(80, 80) % 3 == 0

    class Holds(Strategy):
        def phases(self, run, task):
            yield replace(run.scenario.phase(task), optimizer=clbench.SGD(0.1, 0.9), weight_decay=1)

        def terms(self, run, phase):
            yield clbench.Mask({WEIGHT: free})

    moved = train(learner_of(Holds, engine=engine), 1).traces[0].displacement[WEIGHT]
    assert torch.equal(moved != 0, free)


def test_a_network_without_parameters_is_scored(run):
    class FirstPixels(nn.Module):
        def forward(self, x):
            return x.flatten(1)[:, :10]

    class Fixed(Strategy):
        def network(self, run):
            return FirstPixels()

    result = run(Fixed)
    assert result.matrix.loc[4].between(0.01, 0.3).all()
    assert result.record["timing"]["steps"] == result.metrics["forgetting"] == 0


@ENGINES
def test_a_phase_without_parameters_is_a_pass_that_accumulates(engine):
    class Sums(Strategy):
        def phases(self, run, task):
            steps = -(-len(task.train) // 50)
            usual = run.scenario.phase(task)
            yield replace(usual, parameters=[], shuffled=True, steps=steps, batch_size=50)

        def terms(self, run, phase):
            self.total = torch.zeros(64)
            yield Edit(before=lambda s: self.total.add_(s.batch.x.flatten(1).sum(0)), static=True)

    learner = learner_of(Sums, engine=engine)
    before, task = weights(learner), learner.run.tasks[0]
    assert train(learner, 1).plans[-1].capture.used == (engine == "auto")
    everything = torch.cat([batch.x for batch in task.batches(task.train)])
    assert torch.equal(next(iter(learner.strategies.values())).total, everything.flatten(1).sum(0))
    assert same(before, weights(learner))


@pytest.mark.parametrize("stalls_after", [None, 1])
def test_hat_slows_on_a_plateau_stops_and_keeps_its_best_epoch(stalls_after, monkeypatch):
    seen = []

    def loss(plateau, step):
        seen.append((step.rate, weights(learner)))
        return -len(seen) if stalls_after is None else abs(len(seen) - 2)

    monkeypatch.setattr(hat.Plateau, "_loss", loss)
    monkeypatch.setattr(hat, "_epoch", lambda phase: 2)
    learner = learner_of("hat", settings={"steps": 40, "hidden": 8, "hat.learning_rate": 5e-4})
    steps = train(learner, 1).traces[0].steps
    rates = [1] * 20 if stalls_after is None else [1] * 7 + [1 / 3] * 5
    assert ([rate for rate, _ in seen], steps) == (rates, 2 * len(rates))
    assert same(weights(learner), seen[stalls_after or -1][1])


class Switches(Strategy):
    """Between steps it changes a Python number, replaces a tensor, and slows down."""

    def terms(self, run, phase):
        self.weight, self.target = 0.1, torch.zeros(10)

        def switch(step):
            self.weight, self.target = 2 * self.weight, self.target + step.recent.value.mean()
            step.rate /= 2

        def loss(step):
            return self.weight * (step.outputs - self.target).square().mean()

        yield clbench.ExtraLoss(loss, static=True)
        yield clbench.Periodic(12, switch)


def test_a_periodic_action_may_change_what_static_code_uses():
    settings = NETWORKS["pdigits20"]
    assert_every_path_agrees(
        lambda **how: learner_of([InEpochs, Switches], settings=settings, **how)
    )


def test_a_tensor_on_another_device_is_not_captured():
    x, elsewhere = torch.ones(3), torch.ones(3, device="meta")
    assert not record(lambda: [x + 1], [x]).obstacle
    assert "another device" in record(lambda: [elsewhere + 1], [x]).obstacle


def test_an_edit_may_borrow_grad_for_a_backward_pass_of_its_own():
    def borrowing(tidy):
        def halve(step):
            step.model.zero_grad()
            step.predict(step.batch.x).sum().backward()
            replace_gradients(step)
            if tidy:
                step.model.zero_grad()

        class Borrows(Strategy):
            def terms(self, run, phase):
                yield Edit(gradients=halve)

        return learner_of(Borrows, settings={"optimizer": "sgd", "learning_rate": 0.2})

    learners = (
        borrowing(True),
        learner_of("finetune", settings={"optimizer": "sgd", "learning_rate": 0.1}),
    )
    torch.testing.assert_close(*(train(own, 1) and weights(own) for own in learners), **CLOSE)
    with pytest.raises(clbench.ClbenchError, match="unclear which gradient"):
        train(borrowing(False), 1)


@pytest.mark.parametrize("where", ["module", "parameter", "model"])
def test_undeclared_code_inside_a_static_model_runs_at_every_step(where):
    calls = []

    class Counts(nn.Module):
        def forward(self, x):
            calls.append(1)
            return x

    class Hides(Strategy):
        def setup(self, run):
            if where == "module":
                run.model.network.input_dropout = Counts()
            elif where == "parameter":
                run.model.get_parameter(WEIGHT).register_hook(lambda _: calls.append(1))
            else:
                run.model.register_forward_hook(lambda *_: calls.append(1))

    train(learner_of(Hides), 1)
    assert len(calls) == 6


def test_code_between_steps_may_draw_from_any_global_generator():
    class Draws(Strategy):
        def phases(self, run, task):
            yield replace(run.scenario.phase(task), augment=lambda x, _: x + torch.rand_like(x))

        def terms(self, run, phase):
            def slow(step):
                step.rate = random.random() * np.random.random()

            yield clbench.Periodic(25, slow)

    settings = {"steps": 80, "hidden": 10}
    stack = [learner_of(Draws, settings=settings, seed=seed, stacked=True) for seed in (1, 0)]
    assert train_together(stack, 1).plans[-1].stacking
    train(reference := learner_of(Draws, settings=settings, engine="reference"), 1)
    torch.testing.assert_close(weights(stack[1]), weights(reference), **CLOSE)


def test_a_phase_that_was_saved_in_a_stack_resumes_alone():
    saved = {}

    class Saves(Recorder):
        every = 10
        get = staticmethod(lambda: saved.get("state"))

        def put(self, state):
            saved.setdefault("state", {name: part.clone() for name, part in state.items()})

        def checkpoint(self, number):
            return self

        def stepped(self, step):
            self.first = getattr(self, "first", step.index)

    whole, resumed = (
        learner_of("replay", settings={"steps": 30}, stacked=s) for s in (True, False)
    )
    for learner in (whole, resumed):
        train(learner, 1)
        learner.learn(seen := Saves(0))
    assert seen.first >= 10
    torch.testing.assert_close(weights(resumed), weights(whole), **CLOSE)


def test_what_is_replayed_may_return_lists_but_not_run_in_inference_mode():
    x, both = torch.ones(2, 3), Kernel(lambda x: (None, [x + 1, x + 2]))
    recording = record(lambda: both(x)[1], [x])
    assert [part[0, 0] for part in replay_of(recording, {})([2 * x])] == [3, 4]
    copying = torch.inference_mode()(lambda: [x.T.reshape(-1)])
    assert "inference_mode" in record(copying, [x]).obstacle


def test_a_replay_takes_a_method_only_for_the_same_operation():
    x, at = torch.arange(1.0, 17).view(4, 4), torch.tensor([3, 0, 2, 1])

    def step():
        y = (x.t().mm(x).addmm(x, x, beta=2, alpha=3).add(x, alpha=2).sub(1, alpha=3) * x).relu()
        y = y.div(2).add_(x, alpha=2).sub_(x).mul_(3).div_(x).clamp_(max=900) % x
        y.index_copy_(1, at, y.index_select(0, at)).scatter_reduce_(0, at[None], x, "amax")
        parts = y[None].bmm(x[None]).view(2, 8).split([3, 5], 1)
        best = y.topk(2, 0, largest=False)
        return [*parts, *best, y.sum(1, True), y.gather(1, at[None]), y.view(torch.int32)]

    recording = record(step, [x, at])
    assert {operation.function for operation in recording.operations} >= METHODS
    replay = replay_of(recording, {})
    assert record(lambda: replay([x, at]), [x, at]).operations == recording.operations
    torch.testing.assert_close(replay([x, at]), step(), rtol=0, atol=0)


def test_a_replay_leaves_out_a_loss_that_only_its_gradient_needs():
    x, w = torch.ones(3), torch.full((3,), 3.0, requires_grad=True)
    recording = record(lambda: torch.autograd.grad(((w * x) ** 2).mean(), w), [x])
    replay = replay_of(recording, recording.state)
    assert replay([2 * x])[0].tolist() == [8, 8, 8]
    replayed = [own.function for own in record(lambda: replay([x]), [x]).operations]
    assert torch.ops.aten.mean.default not in replayed


def test_a_replay_frees_its_state_without_the_garbage_collector():
    x, total = torch.ones(3), torch.zeros(3)
    recording = record(lambda: [total.add_(x)], [x])
    state = {number: part.clone() for number, part in recording.state.items()}
    (held,) = map(weakref.ref, state.values())
    replay = replay_of(recording, state)
    del state
    assert held() is not None
    del replay
    assert held() is None


def test_a_stop_within_a_replayed_kernel_is_no_failure_of_one_run():
    learner, calls = learner_of("si"), []

    def update(*arguments):
        calls.append(1)
        if len(calls) == 5:
            raise SystemError("as Numba wraps it") from SystemExit(143)

    learner.engine.hardware = replace(learner.engine.hardware, update=Kernel(update))
    with pytest.raises(SystemExit, match="143"):
        train_together([learner], 1)
