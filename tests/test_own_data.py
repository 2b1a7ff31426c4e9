"""A user's own data, in the forms that people save it in."""

import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import learner_of
from torch import nn
from torch.utils.data import TensorDataset

import clbench
from clbench import ClbenchError
from clbench_scenarios.custom.base import Split
from clbench_scenarios.datasets.labelled import labelled
from clbench_scenarios.datasets.sources import Source

Y = np.arange(48) % 4
X = np.random.default_rng(0).integers(100, size=(48, 3, 8, 6), dtype=np.uint8)
X[np.arange(48), :, Y] = 255


def read_splits(path, score_on):
    return Source(path).read(score_on)[0]


def save(x=X, y=Y, **changes):
    np.savez(
        "data.npz",
        **{"x_train": x[:32], "y_train": y[:32], "x_test": x[32:], "y_test": y[32:]} | changes,
    )
    return "data.npz"


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.transpose(0, 2, 3, 1), Y + 1),
        (X / 255, 10 * Y[:, None] - 10),
        (X.astype(">i4"), Y.astype(float)),
        (np.asfortranarray(X), np.eye(4)[Y]),
        (X, np.array(["ant", "bee", "çat", "édog"])[Y]),
        (X, np.array(["2", "9", "10", "11"], object)[Y]),
        (X, np.array([b"a", b"b", b"c", b"d"])[Y]),
    ],
)
def test_every_form_of_an_npz_gives_the_same_examples(x, y):
    settings = {"data": save(x, y), "n_tasks": 1, "shuffle": False}
    (task,) = learner_of("finetune", "split", settings).run.tasks
    batch = next(task.batches(task.scored))
    torch.testing.assert_close(batch.x, torch.from_numpy(X[32:]) / 255)
    assert batch.y.tolist() == Y[32:].tolist()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": Y[32:] % 3}, "'3' is missing from the test split"),
        ({"y_train": Y[:32] % 3}, "'3' is missing from the train split"),
        ({"y_train": Y[:31]}, "32 inputs, but 31 labels"),
        ({"y_train": Y[:32] + 0.5}, "Label 0 is 0.5"),
        ({"x_test": X[32:, :, :5]}, "test inputs"),
        ({"x_train": np.full((32, 5), np.nan)}, "NaN"),
        ({"x_train": np.zeros((32, 5, 6, 7))}, "ambiguous"),
        ({"y_train": np.array([Payload()] * 32)}, "only arrays are allowed"),
    ],
)
def test_a_bad_npz_is_explained(changes, message):
    with pytest.raises(ClbenchError, match=message):
        labelled(read_splits(save(**changes), "test"))
    assert not Path("ran").exists()


def write_images(root):
    shades = {"=café": 0, "dog": 85, "eel": 170, "fox": 255}
    for split, form in (("train", "NFC"), ("Test", "NFD")):
        for name, shade in shades.items():
            folder = Path(root, split, unicodedata.normalize(form, name))
            folder.mkdir(parents=True)
            grey = Image.new("L", (8, 6), shade)
            grey.save(folder / "a.PNG")
            grey.convert("RGB").resize((20, 20)).save(folder / "b.JPG", quality=100)
            Image.new("RGBA", (8, 6), (0, 0, 0, 255 - shade)).save(folder / "c.png")
            Image.fromarray(np.full((6, 8), 257 * shade, np.uint16)).save(folder / "d.tif")
            for stray in (".DS_Store", "._a.png", "Thumbs.db"):
                (folder / stray).write_text("not an image")
        Path(root, split, ".ipynb_checkpoints").mkdir()


def test_an_untidy_folder_of_images_just_works(cli):
    write_images("my pictures")
    data = labelled(read_splits("my pictures", "test"))
    assert data.classes == ["=café", "dog", "eel", "fox"]
    assert torch.equal(
        data.scored.x, (85 * data.scored.labels).view(16, 1, 1, 1).expand(16, 3, 6, 8).float()
    )
    line = (
        "run --scenario split --strategy si --set 'data=my pictures' --set steps=1 --set n_tasks=2"
    )
    assert cli(f"{line} --set shuffle=false").code == 0
    (result,) = clbench.load("results")
    assert list(result.matrix) == ["=café | dog", "eel | fox"]
    assert (result.folder / "matrix.csv").read_text().startswith("after_task,'=café | dog,")
    Path("my pictures/Test/dog/e.png").write_text("broken")
    assert "dog/e.png" in cli(line).err
    assert cli(f"{line} --set score_on=validation").code == 0


@pytest.mark.parametrize("scenario", ["split", "permuted"])
@pytest.mark.parametrize(
    ("network", "setting"), [("mlp", "class"), ("conv", "domain"), ("resnet18", "task")]
)
def test_each_network_learns(run, scenario, network, setting):
    settings = {
        "data": save(),
        "n_tasks": 2,
        "network": network,
        "setting": setting,
        "batch_size": 8,
    }
    result = run(
        "finetune", scenario, settings | {"steps": 40 if network == "resnet18" else 80}, tasks=1
    )
    assert result.metrics["learning_accuracy"] > 0.7
    assert result.record["setting"] == setting


def test_the_data_is_the_identity_and_its_path_is_not(run):
    def folder(path):
        return run("finetune", "split", {"data": path, "n_tasks": 2, "steps": 1}).folder

    first = folder(save())
    assert folder(Path("data.npz").rename("moved.npz")) == first
    assert folder(save(255 - X)) != first


def test_any_datasets_and_any_module_will_do(run):
    x, y = torch.from_numpy(X) / 255, torch.from_numpy(Y)
    data = TensorDataset(x[:32], y[:32]), TensorDataset(x[32:], y[32:])

    def result(strategy, activation=nn.ReLU, outputs=4):
        torch.manual_seed(0)
        network = nn.Sequential(
            nn.Flatten(), nn.Linear(144, 9), activation(), nn.Linear(9, outputs)
        )
        return run(
            strategy, Split(data=data, network=network, n_tasks=2, steps=150, learning_rate=0.01)
        )

    first = result("ewc")
    assert first.metrics["learning_accuracy"] == 1
    assert first.folder == result("ewc").folder != result("ewc", nn.Tanh).folder
    with pytest.raises(clbench.Refused, match="hidden layers"):
        result("xdg")
    with pytest.raises(ClbenchError, match="has 3 outputs"):
        result("ewc", outputs=3)


def test_rotated_mnist_turns_each_task_by_its_own_angle(mnist_dir):
    tasks = learner_of("finetune", "rotated-mnist").run.tasks
    bar = torch.zeros(1, 28, 28, dtype=torch.uint8)
    bar[0, 13:15, 4:24] = 255
    turned = torch.cat([task.transform(bar) for task in tasks]).flatten(1)
    assert len(turned.unique(dim=0)) == 20
    torch.testing.assert_close(turned.sum(1), torch.full((20,), 40.0), rtol=0.05, atol=0)


def test_float_images_keep_their_values_and_an_unreadable_class_is_named():
    for name, value in [("a", 0.25), ("b", 0.5)]:
        for split in ("train", "test"):
            Path(split, name).mkdir(parents=True)
            Image.fromarray(np.full((4, 4), value, np.float32)).save(Path(split, name, "0.tif"))
    assert labelled(read_splits(".", "test")).scored.x[:, 0, 0, 0].tolist() == [0.25, 0.5]
    Path("train/c").mkdir()
    with pytest.raises(ClbenchError, match="train/c holds no image"):
        read_splits(".", "test")


def test_hat_learns_from_less_than_one_batch(run):
    result = run("hat", "split", {"data": save(), "n_tasks": 2, "steps": 200, "hidden": 80})
    assert result.metrics["average_accuracy"] == 1
