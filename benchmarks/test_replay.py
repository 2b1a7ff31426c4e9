"""DER++ on `perm-mnist`, against the loop that one would write by hand. These need MNIST."""

import subprocess

import pytest
import torch
from test_defaults import COMMAND, in_a_new_folder
from test_steps import at_second_task, learner_of
from torch import nn
from torch.nn import functional

STEPS, BATCH, CAPACITY = 469, 128, 500


def test_derpp(timed):
    timed("derpp", at_second_task("perm-mnist", "derpp", STEPS), STEPS, rounds=7)


def test_a_plain_loop(timed):
    """The task is permuted and scaled beforehand, and the buffer is three tensors."""
    task = learner_of("perm-mnist", "derpp").run.tasks[0]
    data = next(task.batches(task.train, len(task.train)))
    inputs, labels = data.x.flatten(1), data.y
    hidden = [part for size in (784, 100) for part in (nn.Linear(size, 100), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(100, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    stored_x, stored_y = inputs[:CAPACITY].clone(), labels[:CAPACITY].clone()
    stored_logits, seen = model(stored_x).detach(), CAPACITY

    def epoch():
        nonlocal seen
        for batch in torch.randperm(len(inputs)).split(BATCH):
            x, y = inputs[batch], labels[batch]
            first, second = (torch.randperm(CAPACITY)[:BATCH] for _ in range(2))
            outputs = model(x)
            loss = functional.cross_entropy(outputs, y)
            loss += functional.mse_loss(model(stored_x[first]), stored_logits[first])
            loss += 0.5 * functional.cross_entropy(model(stored_x[second]), stored_y[second])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            places = (torch.rand(len(x)) * (seen + 1 + torch.arange(len(x)))).long()
            kept = (places < CAPACITY).nonzero()[:, 0]
            for stored, new in (stored_x, x), (stored_y, y), (stored_logits, outputs.detach()):
                stored[places[kept]] = new[kept]
            seen += len(x)

    timed("plain derpp", epoch, STEPS, rounds=7, warmup_rounds=1)


@pytest.mark.parametrize("seeds", [1, 10])
def test_seeds(seeds, timed):
    line = f"--scenario perm-mnist --strategy derpp --device cpu --seeds {seeds} --out"

    def command(out):
        subprocess.run([*COMMAND, *line.split(), out], check=True, capture_output=True)

    timed(f"derpp x{seeds}", in_a_new_folder(command), rounds=1)
