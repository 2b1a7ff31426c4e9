"""Real pretrained models, and a few images for them."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from clbench import MissingData
from clbench_scenarios.pretrained.hub import model_files

# Imported before a test moves the cache folder, so that models are fetched only once.
constants = pytest.importorskip("huggingface_hub.constants")

RESNET, VIT = "timm/resnet18.a1_in1k", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
DATA = Path("data")
Y = np.arange(40) % 4
# A colour for each class, in blotches.
COARSE = (
    np.random.default_rng(0).integers(100, size=(40, 4, 4, 3)) + 150 * np.eye(4, 3)[Y, None, None]
)
IMAGES = np.stack([Image.fromarray(x).resize((24, 24)) for x in COARSE.astype(np.uint8)])
SMALL = {"data": "own.npz", "n_tasks": 2, "steps": 30, "batch_size": 8, "backbone_size": 32}


def fetched(name):
    pytest.importorskip("timm")
    try:
        return model_files(name, DATA)
    except MissingData as problem:
        (pytest.fail if os.environ.get("CLBENCH_REQUIRE_DATA") else pytest.skip)(str(problem))


def write_images():
    np.savez("own.npz", x_train=IMAGES[:32], y_train=Y[:32], x_test=IMAGES[32:], y_test=Y[32:])
