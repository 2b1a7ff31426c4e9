"""Data sets on disk and from mirrors, which are all a mock on loopback."""

import gzip
import hashlib
import pickle
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import learner_of, write_omniglot

import clbench
from clbench import ClbenchError, MissingData
from clbench.config import plugins
from clbench.config.card import card_of
from clbench_scenarios.datasets import mnist, omniglot

PIXELS = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_mnist(folder, zipped):
    folder.mkdir(parents=True)
    for name in mnist.ARCHIVE_MD5:
        data = PIXELS if "images" in name else np.arange(40, dtype=np.uint8) % 10
        content = struct.pack(f">{1 + data.ndim}I", 0x800 + data.ndim, *data.shape) + data.tobytes()
        (folder / (name + ".gz" * zipped)).write_bytes(
            gzip.compress(content) if zipped else content
        )


@pytest.fixture
def served(mirror, request):
    """A new folder on the mock, with its address."""
    name = hashlib.md5(request.node.name.encode()).hexdigest()
    return mirror[0] / name, f"{mirror[1]}/{name}"


@pytest.mark.parametrize("zipped", [False, True])
def test_mnist_is_read_without_writing_to_its_folder(tmp_path, zipped):
    write_mnist(tmp_path / "MNIST/raw", zipped)
    before = sorted(tmp_path.rglob("*"))
    train, test = mnist.mnist(tmp_path, "test")
    assert np.array_equal(train.x, PIXELS)
    assert test.labels[:3].tolist() == [0, 1, 2]
    assert sorted(tmp_path.rglob("*")) == before


def test_the_real_mnist_is_the_data_behind_the_published_rows(mnist_dir, run):
    result = run("finetune", "split-mnist", {"steps": 1}, tasks=1)
    assert {
        card_of(plugins.load("scenario", name)).data
        for name in ("pmnist100", "pmnist500", "split-mnist")
    } == {result.record["data"]}


def test_a_download_passes_dead_and_corrupt_mirrors(tmp_path, served, monkeypatch):
    folder, address = served
    write_mnist(folder / "good", zipped=True)
    shutil.copytree(folder / "good", folder / "corrupt")
    for name in mnist.ARCHIVE_MD5:
        monkeypatch.setitem(mnist.ARCHIVE_MD5, name, md5(folder / "good" / f"{name}.gz"))
        (folder / "corrupt" / f"{name}.gz").write_bytes(b"<html>")
    monkeypatch.setenv("CLBENCH_MIRROR", f"{address}/dead {address}/corrupt")
    with pytest.raises(MissingData, match="wrong checksum"):
        mnist.mnist(tmp_path, "test")
    assert not list((tmp_path / "MNIST/raw").iterdir())
    monkeypatch.setenv("CLBENCH_MIRROR", f"{address}/dead {address}/corrupt {address}/good")
    assert np.array_equal(mnist.mnist(tmp_path, "test")[1].x, PIXELS)
    assert len(list((tmp_path / "MNIST/raw").iterdir())) == 4


def test_without_mnist_the_message_names_the_files_and_the_folder(cli):
    ended = cli("run --scenario pmnist100 --strategy si --data-dir nothing")
    assert ended.code == 2
    assert all(name in ended.err for name in [*mnist.ARCHIVE_MD5, "nothing/MNIST/raw"])


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("kept", [0, 6, 2000])
def test_a_truncated_file_is_named(tmp_path, zipped, kept):
    write_mnist(tmp_path / "MNIST/raw", zipped)
    (path,) = tmp_path.glob("MNIST/raw/t10k-images*")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ClbenchError, match=f"{path.name} is truncated"):
        mnist.mnist(tmp_path, "test")
    assert len(mnist.mnist(tmp_path, "validation")[1]) == 10


def test_omniglot_downloads_and_reads_as_the_unzipped_folders_do(tmp_path, served, monkeypatch):
    folder, address = served
    unzipped = write_omniglot(tmp_path / "unzipped")
    for half in omniglot.ARCHIVE_MD5:
        archive = shutil.make_archive(folder / half, "zip", unzipped / "omniglot-py", half)
        monkeypatch.setitem(omniglot.ARCHIVE_MD5, half, md5(Path(archive)))
    with pytest.raises(MissingData, match="images_background"):
        omniglot.alphabets(tmp_path / "new", "test")
    monkeypatch.setenv("CLBENCH_MIRROR", address)
    pairs = zip(*(omniglot.alphabets(d, "test") for d in (unzipped, tmp_path / "new")), strict=True)
    assert [torch.equal(a.images, b.images) for a, b in pairs] == [True] * 3


@pytest.mark.parametrize(("classes", "tasks"), [(10, 5), (100, 10)])
def test_cifar_downloads_through_torchvision(tmp_path, served, monkeypatch, classes, tasks):
    from torchvision import datasets

    (folder, address), kind = served, getattr(datasets, f"CIFAR{classes}")
    inner = folder / kind.base_folder
    inner.mkdir(parents=True)
    data = np.random.default_rng(0).integers(256, size=(2 * classes, 3072), dtype=np.uint8)
    for listed in ("train_list", "test_list"):
        (inner / listed).write_bytes(pickle.dumps({"data": data, "labels": [*range(classes)] * 2}))
        monkeypatch.setattr(kind, listed, [[listed, md5(inner / listed)]])
    (inner / "meta").write_bytes(pickle.dumps({"names": [f"class {n}" for n in range(classes)]}))
    monkeypatch.setattr(
        kind, "meta", {"filename": "meta", "key": "names", "md5": md5(inner / "meta")}
    )
    with tarfile.open(folder / kind.filename, "w:gz") as archive:
        archive.add(inner, kind.base_folder)
    monkeypatch.setattr(kind, "tgz_md5", md5(folder / kind.filename))
    options = {"settings": {"steps": 2, "batch_size": 4}, "data_dir": tmp_path, "quiet": True}
    with pytest.raises(MissingData, match=kind.filename):
        clbench.run(f"split-cifar{classes}", "xdg+si", **options)
    monkeypatch.setenv("CLBENCH_MIRROR", address)
    assert clbench.run(f"split-cifar{classes}", "xdg+si", **options).matrix.shape == (tasks, tasks)
    stored = learner_of("finetune", f"split-cifar{classes}", data_dir=tmp_path).run.tasks[0].train.x
    assert np.array_equal(stored.flatten(1), data)
