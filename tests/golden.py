"""Tiny runs that pin what the core computes. To store their results: python tests/golden.py

Their plugins are defined here, so that only a change to the core can move them. They train in
float64, and are compared within a tolerance, as processors round differently.
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from support import learner_of, train

import clbench
from clbench.core.numerics import NUMERICS

STORED = Path(__file__).with_suffix(".json")
NETWORKS = {
    "mlp": lambda: clbench.MLP(48, [12, 12], 6, input_dropout=0.1, dropout=0.3),
    "conv": lambda: clbench.ConvNet((3, 4, 4), [4], 6),
    "lstm": lambda: Last(torch.eye(16), 5, 6, spread=0.3),
}


class Last(clbench.LSTM):
    def forward(self, x, context):
        return super().forward(x.flatten(2), context)[:, -1]


@dataclass(frozen=True, kw_only=True)
class Noise(clbench.Scenario):
    network: str = "mlp"
    steps: int = 5
    batch_size: int = 8
    learning_rate: float = 0.02

    def curriculum(self, streams, data_dir):
        x = torch.rand(90, 3, 4, 4, generator=streams.host("data")) - 0.5
        train, scored = clbench.Examples.of(x, torch.arange(90) % 6).hold_out(0.3)
        tasks = []
        for first in 0, 3:
            own = [part.of_classes([first, first + 1, first + 2]) for part in (train, scored)]
            tasks.append(clbench.Classification(str(first), *own, head=range(first, first + 3)))
        return clbench.Curriculum(tasks, clbench.fingerprint(x))

    def build_network(self, tasks):
        return NETWORKS[self.network]()


@dataclass
class Uses(clbench.Strategy):
    """Uses the parts of the core that `parts` names."""

    parts: str = ""
    importance: dict = clbench.state(dict)

    def setup(self, run):
        if "gates" in self.parts:
            sizes = run.model.hidden.items()
            live = {name: torch.rand(2, size) < 0.6 for name, size in sizes}
            run.model.attach("gates", clbench.FixedGates(live))

    def phases(self, run, task):
        phase = run.scenario.phase(task)
        if "epochs" in self.parts:
            phase = replace(
                phase,
                optimizer=clbench.SGD(0.1, momentum=0.9),
                shuffled=True,
                schedule=lambda done: 1 - done / 2,
                weight_decay=0.1,
                augment=lambda x, generator: x + torch.rand(x.shape, generator=generator) / 9,
            )
        yield phase

    def terms(self, run, phase):
        yield clbench.Penalty(self.importance, 3, implicit="implicit" in self.parts)
        yield clbench.PathIntegral()
        if "mask" in self.parts:
            named = run.model.named_parameters()
            yield clbench.Mask({name: (own > 0).to(own.dtype) for name, own in named})
        if "loss" in self.parts:
            yield clbench.ExtraLoss(self.actor_critic, task_weight=0.5)
            yield clbench.Edit(
                gradients=lambda step: [g.clamp_(-0.1, 0.1) for g in step.gradients.values()]
            )

    def actor_critic(self, step):
        logits, y = step.outputs, step.batch.y
        weights = {"value_weight": 0.5, "entropy_weight": 0.1}
        return clbench.actor_critic_loss(logits, logits.mean(-1), y, y / 2, **weights)

    def consolidate(self, run, phase, trace):
        self.importance = {name: own.abs() for name, own in trace.gradient_integral.items()}
        for labels in "sampled", "exact", "projected":
            if labels in self.parts:
                self.importance = clbench.fisher(
                    run, phase.task, examples=16, labels=labels, dropout=True
                )


RUNS = {
    "adam, gates, the path integral": {"Uses.parts": "gates"},
    "masse-adam, a sampled Fisher": {"optimizer": "masse-adam", "Uses.parts": "sampled"},
    "a carried rmsprop, a mask": {
        "optimizer": "rmsprop",
        "reset_optimizer": False,
        "Uses.parts": "mask",
    },
    "epochs, momentum, decay, a schedule": {"Uses.parts": "epochs"},
    "an extra loss, an edit": {"Uses.parts": "loss"},
    "conv, an implicit penalty": {
        "network": "conv",
        "optimizer": "sgd",
        "Uses.parts": "implicit exact",
    },
    "lstm, a projected Fisher": {"network": "lstm", "Uses.parts": "gates projected"},
}


def result(name):
    """Return the tasks' scores, and sums that any change of a weight or an importance moves."""
    learner = learner_of(Uses, Noise, RUNS[name], engine="reference")
    displacement = train(learner, 2).traces[-1].displacement
    (strategy,) = learner.strategies.values()
    found = [learner.scorer.score(task)["accuracy"] for task in learner.run.tasks]
    for tensors in (
        learner.run.model.parameters(),
        displacement.values(),
        strategy.importance.values(),
    ):
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
        found += [
            flat.norm().item(),
            (flat.abs() @ torch.arange(len(flat)).double().sin().abs()).item(),
        ]
    return found


def matches(found, stored):
    return np.allclose(found, stored, rtol=1e-5, atol=0)


def store():
    before = json.loads(STORED.read_text()) if STORED.exists() else {"numerics": 0, "runs": {}}
    runs = {name: result(name) for name in RUNS}
    if before["numerics"] >= NUMERICS:
        kept = {name: own for name, own in before["runs"].items() if name in runs}
        if moved := [name for name in kept if not matches(runs[name], kept[name])]:
            sys.exit(f"Results have changed ({'; '.join(moved)}). First raise NUMERICS.")
        runs |= kept
    STORED.write_text(json.dumps({"numerics": NUMERICS, "runs": runs}, indent=1) + "\n")


if __name__ == "__main__":
    store()
