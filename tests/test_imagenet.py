"""The ImageNet32 scenario, on small generated files in the official formats."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import learner_of, same, train, write_imagenet

import clbench
from clbench import ClbenchError, MissingData
from clbench_scenarios.datasets.imagenet32 import imagenet32
from clbench_scenarios.imagenet import pretraining
from clbench_scenarios.imagenet.trunk import new_trunk

DATA = Path("data")
TINY = {"steps": 2, "batch_size": 4, "hidden": 10, "trunk_weights": "trunk.pt"}


@pytest.fixture(autouse=True)
def trunk():
    torch.manual_seed(0)
    torch.save(new_trunk().state_dict(), "trunk.pt")


def test_both_official_forms_read_alike_and_are_converted_once(capsys):
    pixels = write_imagenet(DATA / "imagenet32")
    write_imagenet(Path("pickles"), pickled=True)
    npz, pickled, again = (
        imagenet32(root, "train", DATA)
        for root in (DATA / "imagenet32", Path("pickles"), Path("pickles"))
    )
    assert capsys.readouterr().err.count("Converting") == 20
    assert npz.digest == pickled.digest == again.digest
    assert npz.labels[:3].tolist() == [0, 1, 2]
    assert np.array_equal(pickled.read(torch.tensor([199, 0])).flatten(1), pixels[[199, 0]])


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickle_that_asks_for_more_than_arrays_is_refused():
    write_imagenet(DATA, pickled=True)
    (DATA / "train_data_batch_3").write_bytes(pickle.dumps({"data": Payload(), "labels": [1]}))
    with pytest.raises(ClbenchError, match=r"train_data_batch_3: it asks for \w+\.mkdir"):
        imagenet32(DATA, "train", DATA)
    assert not Path("ran").exists()
    assert not list(DATA.rglob("*.bytes"))


def test_missing_files_say_where_to_get_them():
    with pytest.raises(MissingData, match=r"image-net\.org"):
        learner_of("si", "imagenet32-split", data_dir=DATA)


@pytest.mark.parametrize(("dropout", "heads"), [(0.25, "shared"), (0, "per-task")])
def test_cached_features_give_the_whole_frozen_trunks_output(dropout, heads):
    pixels = write_imagenet(DATA / "imagenet32")
    settings = TINY | {"trunk_dropout": dropout, "heads": heads}
    learner = learner_of("xdg+si", "imagenet32-split", settings, data_dir=DATA)
    network, task, trunk = learner.run.model.network, learner.run.tasks[1], new_trunk()
    assert train(learner, 2).plans[1].compaction
    trunk.load_state_dict(torch.load("trunk.pt"))
    expected = trunk(torch.from_numpy(pixels[task.train.rows]).view(-1, 3, 32, 32) / 255)
    for _ in range(2):
        features = next(task.batches(task.train)).x.double()
        torch.testing.assert_close(network.trunk.eval()(features).float(), expected)
    assert torch.equal(network.trunk.train()(features), network.trunk(features)) == (not dropout)
    assert learner.run.model(features, 1).shape == (100, 10)
    assert network.layers["output"].out_features == (10 if heads == "shared" else 20)


def test_the_result_says_what_stands_in(run):
    write_imagenet(DATA / "imagenet32")
    safetensors.torch.save_file(torch.load("trunk.pt"), "trunk.safetensors")
    result = run(
        "si", "imagenet32-split", TINY | {"trunk_weights": "trunk.safetensors"}, data_dir=DATA
    )
    assert result.record["departures"] == [
        "the trunk has a user's weights",
        "200 other images stand in for ImageNet32",
    ]
    torch.save({"weight": Payload()}, "trunk.pt")
    with pytest.raises(ClbenchError, match="trunk's tensors"):
        run("si", "imagenet32-split", TINY, data_dir=DATA)
    assert not Path("ran").exists()


def test_a_trunk_without_an_active_unit_is_not_kept(monkeypatch):
    monkeypatch.setattr(pretraining, "_HIDDEN", 8)
    black = clbench.Examples.of(torch.zeros(4, 3, 32, 32, dtype=torch.uint8), torch.arange(4))
    with pytest.raises(ClbenchError, match="no unit"):
        pretraining.pretrained_trunk(
            Path("t.safetensors"), lambda: black, 1, 4, torch.device("cpu")
        )
    assert not Path("t.safetensors").exists()


def test_pretraining_resumes_exactly_and_is_cached(monkeypatch):
    monkeypatch.setattr(pretraining, "_HIDDEN", 8)
    monkeypatch.setattr(pretraining, "_STEPS_BETWEEN_SAVES", 2)
    data = clbench.Examples.of(
        torch.randint(256, (12, 3, 32, 32), dtype=torch.uint8), torch.arange(12) % 3
    )

    def trunk(name, examples=lambda: data):
        return pretraining.pretrained_trunk(
            Path(name), examples, 5, 4, torch.device("cpu")
        ).state_dict()

    def save_and_stop(path, content):
        clbench.write_atomically(path, content)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(pretraining, "write_atomically", save_and_stop)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                trunk("broken.safetensors")
    assert safetensors.torch.load_file("broken.resume")["0"] == 4
    assert same(trunk("broken.safetensors"), trunk("whole.safetensors"))
    assert same(trunk("whole.safetensors", examples=None), trunk("broken.safetensors"))
