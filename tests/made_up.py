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
