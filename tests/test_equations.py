"""The reference engine against equations 7 to 14 of Masse et al., written out with autograd."""

import pytest
import torch
from support import Recorder, learner_of, train, weights
from torch.nn.functional import cross_entropy

CLOSE = {"rtol": 1e-8, "atol": 1e-11}


def forward(theta, x, gates):
    for layer in ("hidden1", "hidden2"):
        x = x.double() @ theta[f"network.layers.{layer}.weight"].T
        x = (x + theta[f"network.layers.{layer}.bias"]).relu() * gates.get(layer, 1)
    return x @ theta["network.layers.output.weight"].T + theta["network.layers.output.bias"]


class AuthorsAdam(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for p in self.param_groups[0]["params"]:
            own = self.state[p]
            own["m"] = 0.9 * own.get("m", 0) + 0.1 * p.grad
            own["v"] = 0.999 * own.get("v", 0) + 0.001 * p.grad**2
            p.data -= 0.1**0.5 * self.defaults["lr"] * own["m"] / (own["v"].sqrt() + 1e-8)


OPTIMIZERS = {"adam": torch.optim.Adam, "masse-adam": AuthorsAdam, "sgd": torch.optim.SGD}


def literal_fisher(theta, x, gates):
    fisher = dict.fromkeys(theta, 0)
    for example in x:
        for log_p in forward(theta, example[None], gates)[0].log_softmax(0):
            gradients = torch.autograd.grad(log_p, list(theta.values()), retain_graph=True)
            for name, gradient in zip(theta, gradients, strict=True):
                fisher[name] += log_p.detach().exp() * gradient**2 / len(x)
    return fisher


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("strategy", ["si", "xdg+si", "ewc", "xdg+ewc"])
def test_reference_follows_equations_7_to_11(strategy, optimizer):
    method, c, zeta, rate = strategy.removeprefix("xdg+"), 3.0, 0.01, 0.01
    settings = {"optimizer": optimizer, "learning_rate": rate, f"{method}.c": c, "hidden": 20}
    settings |= {"ewc.labels": "exact", "ewc.examples": 5} if method == "ewc" else {}
    learner = learner_of(strategy, settings=settings, engine="reference")
    run, theta = learner.run, {k: w.requires_grad_() for k, w in weights(learner).items()}
    importance = dict.fromkeys(theta, 0)

    for task in run.tasks[:3]:
        gates = run.model.modulators["xdg"].gates(task.index) if "xdg" in strategy else {}
        fisher_inputs = task.sample(5, run.generator("importance"), None).x
        previous = {name: w.detach().clone() for name, w in theta.items()}
        omega, stepper = dict.fromkeys(theta, 0), OPTIMIZERS[optimizer](theta.values(), rate)
        for batch in train(learner, 1, pause_every=1).batches[0]:
            task_loss = cross_entropy(forward(theta, batch.x, gates), batch.y)
            own = torch.autograd.grad(task_loss, list(theta.values()), retain_graph=True)
            penalty = sum((importance[n] * (theta[n] - previous[n]) ** 2).sum() for n in theta)
            stepper.zero_grad()
            (task_loss + c * penalty).backward()  # (7)
            before = {name: w.detach().clone() for name, w in theta.items()}
            stepper.step()
            for name, gradient in zip(theta, own, strict=True):
                omega[name] += (theta[name].detach() - before[name]) * -gradient  # (9)
        if method == "ewc":
            gained = literal_fisher(theta, fisher_inputs, gates)  # (8)
        else:
            moved = {name: theta[name].detach() - previous[name] for name in theta}
            gained = {n: (omega[n] / (moved[n] ** 2 + zeta)).clamp(min=0) for n in theta}  # (10)
        importance = {name: importance[name] + gained[name] for name in theta}  # (11)
        torch.testing.assert_close(weights(learner), theta, **CLOSE)
        torch.testing.assert_close(learner.strategies[method].importance, importance, **CLOSE)


def test_reward_based_si_follows_equations_12_to_14():
    learner = learner_of("si", "cognitive20-rl", {"steps": 12, "hidden": 6, "batch_size": 64})
    path, rewards = [weights(learner)], []

    class Path(Recorder):
        def stepped(self, step):
            path.append(weights(learner))
            rewards.append(float(step.loss.reward))

    learner.learn(Path())
    importance = learner.strategies["si"].importance
    assert {name for name in path[0] if "value" not in name} == importance.keys()
    assert len(set(rewards)) > 1
    for name, found in importance.items():
        # Batch t is played before update t, so update t shows in reward t + 1.
        terms = [
            (path[t + 1][name] - path[t][name]) * (rewards[t + 1] - rewards[t]) for t in range(11)
        ]
        expected = (sum(terms) / (sum(map(abs, terms)) + 0.01)).abs()
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-12)
