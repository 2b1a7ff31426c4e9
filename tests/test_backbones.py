"""Pretrained backbones, on real models from the hub."""

import copy
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pretrained import DATA, IMAGES, RESNET, SMALL, VIT, Y, constants, fetched, write_images
from support import learner_of, train, write_backbone

from clbench import ClbenchError, MissingData
from clbench_scenarios.datasets import features
from clbench_scenarios.datasets.features import FeatureCache
from clbench_scenarios.pretrained import settings as backbone_settings
from clbench_scenarios.pretrained.hub import model_files


@pytest.fixture(autouse=True)
def own_images():
    write_images()


@pytest.fixture
def passes(monkeypatch):
    """The size of each batch that a backbone is given."""
    sizes, load = [], backbone_settings.load_backbone

    def counting(*arguments):
        backbone = copy.deepcopy(load(*arguments))
        backbone.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        return backbone

    monkeypatch.setattr(backbone_settings, "load_backbone", counting)
    return sizes


def test_each_image_passes_once_however_many_methods_and_seeds_follow(run, passes):
    fetched(RESNET)
    settings = SMALL | {"backbone": RESNET, "hidden": 80}
    for strategy, seed in [("finetune", 0), ("finetune", 1), ("xdg+si", 0), ("replay", 2)]:
        result = run(strategy, "split", settings, seed=seed, data_dir=DATA)
        assert result.metrics["learning_accuracy"] > 0.7
    run("ewc", "split", settings | {"score_on": "validation"}, data_dir=DATA)
    assert sum(passes) == len(IMAGES)
    run("finetune", "split", settings | {"backbone_size": 48}, data_dir=DATA)
    assert sum(passes) == 2 * len(IMAGES)


@pytest.mark.parametrize("name", [RESNET, VIT])
def test_features_are_timms_own_under_the_models_preprocessing(name):
    fetched(name)
    import timm
    from sklearn.datasets import load_sample_images

    photos = np.stack(load_sample_images().images)
    np.savez("own.npz", x_train=photos, y_train=Y[:2], x_test=photos[:, ::-1], y_test=Y[:2])
    model = timm.create_model(f"local-dir:{fetched(name).folder}", pretrained=True, num_classes=0)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model.eval()(torch.stack([prepare(Image.fromarray(x)) for x in photos]))

    def error(**changes):
        settings = {"data": "own.npz", "n_tasks": 1, "backbone": name} | changes
        (task,) = learner_of("finetune", "split", settings, data_dir=DATA).run.tasks
        return (next(task.batches(task.train)).x - expected).norm() / expected.norm()

    # What remains is that Pillow rounds the resized image to bytes.
    assert error() < 0.05 < 0.3 < error(preprocessing="resize")


def test_the_weights_are_the_identity_and_their_place_is_not(run, passes):
    shutil.copytree(fetched(RESNET).folder, "copy")

    def folder(backbone):
        return run("finetune", "split", SMALL | {"backbone": backbone}, data_dir=DATA).folder

    first = folder(RESNET)
    assert folder("copy") == folder("resnet18") == first
    with Path("copy/model.safetensors").open("r+b") as file:
        file.seek(-400, os.SEEK_END)
        file.write(bytes(400))
    assert folder("copy") != first
    assert sum(passes) == 2 * len(IMAGES)


def test_a_stopped_pass_resumes_and_a_damaged_block_is_redone(monkeypatch):
    monkeypatch.setattr(features, "_BLOCK", 4)
    seen = []

    def compute(numbers, stop_at=None):
        if stop_at in numbers.tolist():
            raise KeyboardInterrupt
        seen.extend(numbers.tolist())
        return numbers[:, None] + torch.ones(50)

    everything = torch.arange(10)
    with pytest.raises(KeyboardInterrupt):
        FeatureCache(Path("cache"), 10, partial(compute, stop_at=9)).read(everything)
    cache = FeatureCache(Path("cache"), 10, compute)
    assert cache.read(everything)[:, 0].tolist() == list(range(1, 11))
    assert seen == list(range(10))
    last = min(Path("cache").iterdir(), key=lambda path: path.stat().st_size)
    content = last.read_bytes()
    last.write_bytes(content[:300] + bytes(40) + content[340:])
    assert torch.equal(cache.read(everything), everything[:, None] + torch.ones(50))
    assert seen[10:] == [8, 9]


@pytest.mark.parametrize(("offline", "cause"), [(True, "reached"), (False, "doesn't offer")])
def test_a_missing_model_says_what_to_fetch_and_where_to_put_it(
    monkeypatch, mirror, offline, cause
):
    import huggingface_hub

    real = fetched(RESNET)
    on_the_mock = partial(huggingface_hub.hf_hub_download, endpoint=mirror[1], cache_dir="hub")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", on_the_mock)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    advice = r"model\.safetensors from https://huggingface\.co/lab/net and put them in (\S+)\.$"
    with pytest.raises(MissingData, match=f"{cause}.*{advice}") as refusal:
        model_files("lab/net", DATA)
    shutil.copytree(real.folder, str(refusal.value).split()[-1][:-1])
    assert model_files("lab/net", DATA).digest == model_files(RESNET, DATA).digest


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_weights_load_without_running_code(run):
    Path("model").mkdir()
    shutil.copy(fetched(RESNET).folder / "config.json", "model")
    torch.save({"conv1.weight": Payload()}, "model/pytorch_model.bin")
    with pytest.raises(ClbenchError, match="Can't load the backbone in model"):
        run("finetune", "split", SMALL | {"backbone": "model"}, data_dir=DATA)
    assert not Path("ran").exists()
    Path("model/config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(ClbenchError, match="isn't a timm model"):
        model_files("model", DATA)


def test_inputs_that_are_not_pixels_are_refused(run):
    fetched(RESNET)
    for x, message in [(IMAGES / 128 - 1, "preprocessing=none"), (IMAGES[:, 0, 0], "needs grey")]:
        np.savez("own.npz", x=x, y=Y)
        with pytest.raises(ClbenchError, match=message):
            run("finetune", "split", SMALL | {"backbone": RESNET}, data_dir=DATA)


def test_a_backbone_gives_the_same_scores_from_the_cache_and_in_the_network(run):
    fetched(RESNET)
    settings = SMALL | {"backbone": RESNET, "setting": "class"}
    cached, live = (
        run("ncm", "split", settings | {"cache_features": cache}, data_dir=DATA)
        for cache in (True, False)
    )
    assert cached.matrix.equals(live.matrix)
    assert live.metrics["average_accuracy"] > 0.5
    assert live.record["trained_parameters"] == cached.record["parameters"] == 4 * 513


@pytest.mark.parametrize("trained", [False, True])
def test_a_backbone_in_the_network_changes_only_if_asked(trained):
    fetched(RESNET)
    settings = SMALL | {"backbone": RESNET, "steps": 1, "cache_features": False}
    learner = learner_of("xdg", "split", settings | {"train_backbone": trained}, data_dir=DATA)
    backbone = learner.run.model.network.backbone
    before = copy.deepcopy(backbone.state_dict())
    learner.scorer.score(learner.run.tasks[0])
    train(learner, 1)
    kept = [torch.equal(before[name], now) for name, now in backbone.state_dict().items()]
    assert set(kept) == {not trained}


def test_pretrained_cifar100_has_the_usual_order_and_names_its_stand_ins(run):
    noise = np.random.default_rng(0).integers(256, size=(2, 100, 4, 4, 3), dtype=np.uint8)
    labels = np.arange(100)
    np.savez("own.npz", x_train=noise[0], y_train=labels, x_test=noise[1], y_test=labels)
    settings = {"data": "own.npz", "backbone": write_backbone("vit"), "backbone_size": 16}
    record = run("ncm", "pretrained-cifar100", settings, tasks=1, data_dir=DATA).record
    assert list(record["classes"][0]["outputs"].values())[:4] == ["68", "56", "78", "8"]
    assert record["departures"] == [
        "other images stand in for CIFAR-100",
        "test_vit.r160_in1k stands in for ViT-B/16",
    ]
