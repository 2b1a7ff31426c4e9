"""Store tiny stopped runs for later releases to open. Run it with a release, in an empty folder."""

import numpy as np
import torch
from older_plugin import Taught
from safetensors.torch import save_file

import clbench

DIGITS = {"steps": 30, "hidden": 6, "n_tasks": 3}
STRATEGIES = {
    **{name: {} for name in ("context", "ewc", "ewc-multi", "finetune", "hat", "independent")},
    **{name: {} for name in ("joint", "lwf", "mas", "online-ewc", "progress-compress")},
    **{name: {} for name in ("progressive", "xdg")},
    **{name: {f"{name}.per_class": 1} for name in ("agem", "replay")},
    "si": {"reset_optimizer": False, "full_row_every": 3, "curve_every": 10},
    "split": {"split.parts": 3},
    "avalanche:Naive": {},
    Taught: {},
}
OWN = {"data": "own.npz", "n_tasks": 3, "steps": 10, "hidden": 6, "batch_size": 8}
RUNS = [
    *(("pdigits20", name, DIGITS | own, (3, 64)) for name, own in STRATEGIES.items()),
    ("cognitive20", "xdg+si", {"steps": 2, "hidden": 5, "batch_size": 4}, None),
    ("split", "lwf", OWN | {"setting": "class"}, (3, 5)),
    ("permuted", "finetune", OWN, (3, 5)),
]

if __name__ == "__main__":
    x, y = np.random.default_rng(0).normal(size=(2, 36, 5)).astype("f"), np.arange(36) % 6
    np.savez("own.npz", x_train=x[0], y_train=y, x_test=x[1], y_test=y)
    probes = {}
    for scenario, strategy, settings, shape in RUNS:
        options = {"tasks": 2, "keep_model": True, "device": "cpu", "quiet": True, "out": "."}
        result = clbench.run(scenario, strategy, settings=settings, **options)
        model = clbench.load_model(result)
        torch.manual_seed(0)
        inputs = torch.rand(shape or (1, 4, len(model.network.encoder)))
        probes[f"{result.folder.name} inputs"] = inputs
        for task in 0, 1:
            probes[f"{result.folder.name} {task}"] = model(inputs, task).detach().contiguous()
    save_file(probes, "logits.safetensors")
