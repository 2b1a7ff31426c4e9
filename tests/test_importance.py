"""The Fisher and its relatives, against a loop over examples."""

import pytest
import torch
from support import learner_of, same, train, weights, write_omniglot
from torch import nn

import clbench


class Tied(nn.Module):
    """Uses one layer twice, and another's weight outside the layer."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Linear(64, 8), nn.Linear(8, 8), nn.Linear(8, 10)

    def forward(self, x):
        x = self.twice(self.twice(self.first(x).relu_()).tanh())
        return self.last(x) + nn.functional.linear(x.square(), self.last.weight)


class Strided(clbench.Strategy):
    def network(self, run):
        convolution = nn.Conv2d(2, 3, (2, 3), stride=(1, 2), padding=(0, 2), dilation=(2, 1))
        return nn.Sequential(
            nn.Unflatten(1, (2, 4, 8)), convolution, nn.Flatten(), nn.Linear(30, 10)
        )


class TiedNetwork(clbench.Strategy):
    def network(self, run):
        return Tied()


@pytest.fixture(params=["linear", "tied", "strided", "convolutional", "lstm"])
def learner(request, tmp_path):
    if request.param == "convolutional":
        data = write_omniglot(tmp_path)
        return learner_of("xdg", "omniglot50", {"channels": 15}, data_dir=data)
    if request.param == "lstm":
        return learner_of("xdg+context", "cognitive20", {"hidden": 10})
    return learner_of({"tied": TiedNetwork, "strided": Strided}.get(request.param, "xdg"))


@pytest.mark.parametrize(("chunk", "power"), [(1, 2), (7, 2), (128, 2), (7, 1)])
def test_it_equals_a_loop_over_examples(learner, chunk, power):
    run, task, seen = learner.run, learner.run.tasks[1], []

    def log_likelihood(outputs, batch):
        seen.extend(zip(batch.x, batch.y, strict=True))
        return outputs.log_softmax(-1).gather(-1, batch.y[..., None]).flatten(1).sum(1)

    found = clbench.gradient_moment(
        run, task, log_likelihood, examples=15, chunk=chunk, power=power
    )
    generator, sizes = run.generator("importance"), map(len, torch.arange(15).split(chunk))
    batches = [task.sample(size, generator, None) for size in sizes]
    parameters, expected = run.model.stabilised(), {}
    for x, y in (pair for batch in batches for pair in zip(batch.x, batch.y, strict=True)):
        value = log_likelihood(run.model(x[None], 1), clbench.Batch(x[None], y[None])).sum()
        for name, g in zip(
            parameters, torch.autograd.grad(value, [*parameters.values()]), strict=True
        ):
            expected[name] = expected.get(name, 0) + g.abs() ** power / 15
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-14)


@pytest.mark.parametrize("estimator", ["sampled", "projected"])
def test_labels_come_from_the_model(estimator):
    learner = learner_of("finetune", settings={"steps": 30})
    train(learner, 1)
    run, task = learner.run, learner.run.tasks[1]  # On a new task, the model's labels are wrong.
    with run.streams.globally("test"):
        sampled, exact = (
            clbench.fisher(run, task, examples=8192, labels=labels)["network.layers.output.bias"]
            for labels in (estimator, "exact")
        )
    torch.testing.assert_close(sampled, exact, rtol=0.15, atol=0)


def test_projection_is_less_noisy_than_sampling_for_a_confident_model():
    run, found = learner_of("finetune").run, {}
    # One label in 120 is then another than the first, so 500 draws see about four.
    run.model.network.layers["output"].bias.data[0] = 7
    for labels in ("exact", "sampled", "projected"):
        with run.streams.globally("test"):
            fisher = clbench.fisher(run, run.tasks[0], examples=500, labels=labels)
        found[labels] = fisher["network.layers.hidden1.weight"]
    errors = {labels: (part - found["exact"]).norm() for labels, part in found.items()}
    assert errors["projected"] < errors["sampled"] / 2


def test_the_fisher_is_per_weight_and_zero_where_the_input_always_is():
    run = learner_of("finetune").run
    task = run.tasks[0]
    fisher = clbench.fisher(run, task, examples=4000)["network.layers.hidden1.weight"]
    blank = torch.cat([batch.x for batch in task.batches(task.train)]).sum(0) == 0
    assert fisher.shape == (80, 64)
    assert blank.any()
    assert not fisher[:, blank].any()
    assert len(fisher[:, ~blank].unique()) > 2000


class WithBatchNorm(clbench.Strategy):
    def network(self, run):
        frozen = nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16)).requires_grad_(False).eval()
        return nn.Sequential(frozen, nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 10))


def test_importance_and_scoring_leave_statistics_modes_and_frozen_layers_alone():
    learner = learner_of(
        [WithBatchNorm, "ewc", "mas"], settings={"ewc.examples": 9, "mas.examples": 9}
    )
    model = learner.run.model

    def state():
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def flags():
        return [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]

    untrained, untrained_flags = state(), flags()
    train(learner, 2)
    trained = state()
    assert all(torch.equal(trained[k], untrained[k]) == k.startswith("network.0") for k in trained)
    assert trained["network.1.num_batches_tracked"] == 12
    clbench.fisher(learner.run, learner.run.tasks[0], examples=9, dropout=True)
    learner.scorer.score(learner.run.tasks[0])
    assert same(state(), trained)
    assert flags() == untrained_flags
    assert learner.strategies["ewc"].importance.keys() < weights(learner).keys()
