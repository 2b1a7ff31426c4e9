"""Stored runs with made-up scores, so that tables can be worked out by hand."""

from pathlib import Path

import numpy as np

from clbench import results


def copy_of(run, name, scores, config=(), **changes):
    """Store a run like `run`, with these scores in each cell of each row."""
    record = run.record | {"config": run.config | dict(config)} | changes
    shape = len(record["order"]), len(record["tasks"])
    matrices = {measure: np.broadcast_to(scores, shape) for measure in record["measures"]}
    record["metrics"] = results.summarise(matrices, record)
    return results.write(Path("results", name), record, matrices)


def coloured_squares(classes=4, each=25):
    """Return a training and a test set of noisy 8 x 8 images, with a colour for each class."""
    generator = np.random.default_rng(0)
    colours, y = (
        generator.integers(30, 160, (classes, 3, 1, 1)),
        np.arange(classes * each) % classes,
    )
    noise = generator.integers(60, size=(2, len(y), 3, 8, 8))
    return tuple(((colours[y] + own).astype(np.uint8), y) for own in noise)
