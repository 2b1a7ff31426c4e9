"""Epochs, momentum, decay, schedules, augmentation, and which classes each task gets."""

import numpy as np
import pytest
import torch
from made_up import coloured_squares
from PIL import Image
from support import CLOSE, learner_of, same, train, weights
from torch.nn.functional import cross_entropy, pad
from torch.optim import lr_scheduler
from torchvision import transforms

import clbench
from clbench.core.augmentation import CropFlip
from clbench.runs.evaluator import Evaluator

SQUARES = {"data": coloured_squares(6), "n_tasks": 3, "hidden": 12, "batch_size": 8}
BY_CLASS = SQUARES | {"setting": "class"}
IN_EPOCHS = {"epochs": 2, "steps": 0}


def seen_once_per_epoch(batches, examples, epochs):
    rows = torch.cat([batch.x for batch in batches]).flatten(1).view(epochs, len(examples), -1)
    expected = sorted(examples.flatten(1).tolist())
    assert all(sorted(epoch.tolist()) == expected for epoch in rows)
    assert not torch.equal(rows[0], rows[1])


@pytest.mark.parametrize("strategy", ["finetune", "joint"])
def test_an_epoch_shows_each_example_once(strategy):
    learner = learner_of(strategy, "split", BY_CLASS | IN_EPOCHS)
    (batches,) = train(learner, 1, pause_every=1).batches
    tasks = learner.run.tasks if strategy == "joint" else learner.run.tasks[:1]
    examples = torch.cat([batch.x for task in tasks for batch in task.batches(task.train)])
    seen_once_per_epoch(batches, examples, 2)


class Killed(BaseException):
    pass


class Counts(clbench.Strategy):
    def setup(self, run):
        self.shown = torch.zeros(3, 50)

    def terms(self, run, phase):
        def count(step):
            self.shown[phase.task.index].index_add_(
                0, step.positions, torch.ones(len(step.positions))
            )

        yield clbench.Edit(after=count, static=True)

    def consolidate(self, run, phase, trace):
        assert run.rehearsal or (self.shown[: run.visit + 1] == run.scenario.epochs).all()


@pytest.mark.parametrize("epochs", [1, 2])
def test_an_epoch_shows_each_example_once_across_a_resume(run, monkeypatch, epochs):
    settings = BY_CLASS | {"epochs": epochs, "batch_size": 4, "checkpoint_every": 3}
    settings |= {"derpp.buffer": 70, "augment": "crop-flip", "unseen": "masked"}
    options = {"scenario": "split", "settings": settings, "tasks": 2, "keep_model": True}
    whole, taken, deaths = run([Counts, "derpp"], out="whole", **options), [], [Killed]

    def stepped(self, step):
        taken.append((self.run.visit, step.index))
        if taken[-1] >= (1, 13 * epochs - 6) and deaths:
            raise deaths.pop()

    monkeypatch.setattr(Evaluator, "stepped", stepped)
    with pytest.raises(Killed):
        run([Counts, "derpp"], **options)
    taken.clear()
    resumed = run([Counts, "derpp"], **options)
    assert min(taken) >= (1, 13 * epochs - 9)
    assert resumed.record["timing"]["steps"] == 2 * 13 * epochs
    models = [clbench.load_model(own, settings=settings) for own in (resumed, whole)]
    assert same(*(model.state_dict() for model in models))
    assert (models[0](torch.rand(2, 3, 8, 8), None)[:, 4:] == clbench.IMPOSSIBLE_LOGIT).all()


def test_other_steps_than_the_default_limit_the_epochs():
    def steps(**settings):
        run = learner_of("finetune", "split", SQUARES | settings).run
        return run.scenario.phase(run.tasks[0]).steps

    assert [steps(epochs=100), steps(epochs=100, steps=9), steps(epochs=1, steps=9)] == [700, 9, 7]


SCHEDULES = {
    "constant": ({}, lambda own: lr_scheduler.ConstantLR(own, 1)),
    "cosine": ({}, lambda own: lr_scheduler.CosineAnnealingLR(own, 28)),
    "stepped": (
        {"milestones": [0.25, 3], "rate_factor": 0.3},
        lambda own: lr_scheduler.MultiStepLR(own, [7, 21], 0.3),
    ),
}


@pytest.mark.parametrize("engine", ["auto", "reference"])
@pytest.mark.parametrize(
    ("optimizer", "schedule"),
    [("sgd", "constant"), ("sgd", "cosine"), ("sgd", "stepped"), ("adam", "cosine")],
)
def test_momentum_decay_and_schedules_equal_pytorchs(optimizer, schedule, engine):
    extra, scheduler_of = SCHEDULES[schedule]
    rule = {"weight_decay": 0.05} | ({"momentum": 0.9} if optimizer == "sgd" else {})
    settings = {"epochs": 4, "optimizer": optimizer, "learning_rate": 0.03, "schedule": schedule}
    settings |= BY_CLASS | rule | extra
    learner, twin = (learner_of("finetune", "split", settings, engine=engine) for _ in range(2))
    recorder, model = train(learner, 2, pause_every=1), twin.run.model
    for batches in recorder.batches:
        kind = torch.optim.SGD if optimizer == "sgd" else torch.optim.Adam
        scheduler = scheduler_of(theirs := kind(model.parameters(), 0.03, **rule))
        for batch in batches:
            theirs.zero_grad()
            cross_entropy(model(batch.x, 0), batch.y).backward()
            theirs.step()
            scheduler.step()
    assert all(
        bool(plan.fused_update and plan.capture) == (engine == "auto") for plan in recorder.plans
    )
    torch.testing.assert_close(weights(learner), weights(twin), **CLOSE)


def test_momentum_and_decay_leave_gated_weights_alone():
    settings = {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.1, "schedule": "cosine"}
    fast, plain = (learner_of("xdg", settings=settings, engine=e) for e in ("auto", "reference"))
    before, name = weights(plain), "network.layers.hidden1.weight"
    assert train(fast, 1).plans[0].compaction
    train(plain, 1)
    torch.testing.assert_close(weights(fast), weights(plain), **CLOSE)
    live = plain.run.model.modulators["xdg"].gates(0)["hidden1"]
    assert torch.equal((weights(plain)[name] != before[name]).all(1), live)
    assert torch.equal(weights(plain)[name][~live], before[name][~live])


def test_an_avalanche_strategy_gets_the_same_recipe():
    pytest.importorskip("avalanche")
    settings = BY_CLASS | IN_EPOCHS | {"optimizer": "sgd", "learning_rate": 0.05}
    settings |= {"momentum": 0.9, "weight_decay": 0.1, "schedule": "cosine", "augment": torch.sqrt}
    ours, theirs = (learner_of(name, "split", settings) for name in ("finetune", "avalanche:Naive"))
    train(ours, 2)
    train(theirs, 2)
    torch.testing.assert_close(weights(ours), weights(theirs), **CLOSE)


def test_crop_flip_gives_every_window_of_the_padded_image_and_its_mirror():
    image, black = torch.rand(2, 8, 16), torch.tensor([-1.0, -2.0]).view(2, 1, 1)
    padded = pad(image - black, (1, 1, 1, 1)) + black
    windows = [padded[:, i : i + 8, j : j + 16] for i in range(3) for j in range(3)]
    windows = torch.stack(windows + [window.flip(2) for window in windows])
    augment = CropFlip(black.expand(1, 2, 8, 16), crop=True, flip=True)
    found = augment(image.expand(1800, 2, 8, 16), torch.Generator().manual_seed(0))
    matches = (found[:, None] - windows).abs().amax((2, 3, 4)) < 1e-6
    assert (matches.sum(1) == 1).all()
    assert 60 < matches.sum(0).min() <= matches.sum(0).max() < 140


def test_a_users_transform_is_drawn_for_each_example_and_repeats_under_a_seed():
    def batches(seed):
        settings = SQUARES | {"steps": 5, "augment": transforms.RandomErasing(p=0.5)}
        learner = learner_of("er", "split", settings, seed=seed)
        return torch.stack([batch.x for batch in train(learner, 1, pause_every=1).batches[0]])

    erased = (batches(0) == 0).any((2, 3, 4))
    assert (erased.any(1) & ~erased.all(1)).any()
    assert torch.equal(batches(0), batches(0))


def classes_of(**settings):
    tasks = learner_of("finetune", "split", BY_CLASS | settings).run.tasks
    assert [label for task in tasks for label in task.classes] == list(
        range(sum(len(t.classes) for t in tasks))
    )
    return [[int(name) for name in task.classes.values()] for task in tasks]


def test_the_order_of_the_classes_and_the_size_of_the_first_task():
    assert classes_of(class_order="[5,0,3,1]", n_tasks=2) == [[5, 0], [3, 1]]
    assert classes_of(shuffle=False, first_task=4) == [[0, 1, 2, 3], [4], [5]]
    hundred = classes_of(
        data=coloured_squares(100, 2), class_order="1993", first_task=50, n_tasks=6
    )
    assert [len(own) for own in hundred] == [50, 10, 10, 10, 10, 10]
    assert hundred[0][:5] == [68, 56, 78, 8, 23]


def test_masked_outputs_of_unseen_classes_get_no_gradient():
    for unseen, moved in ("compete", 6), ("masked", 2):
        learner = learner_of("finetune", "split", BY_CLASS | {"steps": 5, "unseen": unseen})
        train(learner, 1)
        assert weights(learner)["network.layers.output.bias"].count_nonzero() == moved


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"momentum": 0.9}, "optimizer=sgd"),
        ({"steps": 0}, "steps or epochs"),
        ({"epochs": 10**9}, "more than 1,000,000,000 steps"),
        ({"schedule": "stepped", "milestones": [35, 45]}, "numbers below epochs=0"),
        ({"augment": transforms.ToTensor()}, "must turn a tensor"),
        ({"class_order": [0, 1, 1]}, "twice"),
        ({"class_order": [0, 1, 7]}, "'7'"),
        ({"class_order": []}, "too few"),
        ({"first_task": 5}, "doesn't fit 6 classes"),
        ({"first_task": 2, "setting": "domain"}, "share a head"),
        ({"unseen": "masked", "setting": "task"}, "needs setting=class"),
        ({"curve_seen": True}, "set curve_every"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(clbench.ClbenchError, match=message):
        train(learner_of("finetune", "split", BY_CLASS | settings), 1)


def test_permuted_pixels_are_not_cropped():
    with pytest.raises(clbench.ClbenchError, match="not permuted pixels"):
        learner_of("finetune", settings={"augment": "crop"})


def test_rot_mnist_turns_bytes_as_pillow_does(mnist_dir):
    run = learner_of("finetune", "rot-mnist", data_dir=mnist_dir).run
    task = run.tasks[3]
    degrees = 180 * float(torch.rand((), generator=run.streams.host("angle", 3)))
    theirs = np.stack([Image.fromarray(x.numpy()).rotate(degrees) for x in task.train.x[:20]])
    assert (task.transform.rearrange(task.train.x[:20]).numpy() == theirs).mean() > 0.998


def test_seq_cifar_is_normalised_and_padded_with_black(tiny):
    settings, data_dir = tiny("seq-cifar10")
    run = learner_of("finetune", "seq-cifar10", settings, data_dir=data_dir).run
    x = torch.cat([batch.x for task in run.tasks for batch in task.batches(task.train)])
    spread, mean = torch.std_mean(x, (0, 2, 3), correction=0)
    torch.testing.assert_close(torch.stack([mean, spread]), torch.arange(2.0)[:, None].expand(2, 3))
    black = run.tasks[0].transform(torch.zeros(9, 3, 8, 8, dtype=torch.uint8))
    assert torch.equal(run.scenario.phase(run.tasks[0]).augment(black, torch.Generator()), black)
