"""The measurements behind the figure, for one run."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from clbench.core.classification import Classification
from clbench.core.model import inference
from clbench.core.terms import Penalty
from clbench.errors import ClbenchError
from clbench.results import Result
from clbench.runs import checkpoint
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.learner import Learner
from clbench.runs.restore import Restored, restore, spec_of
from clbench.ui.progress import ConsoleProgress

NUDGE = 10.0
_BINS = 80
_DECADES = 4
_TOP_QUANTILE = 0.9999


@dataclass
class Analysis:
    label: str
    perturbed: pd.DataFrame
    """For each sampled output weight, its importance and the change in mean accuracy."""
    moves: pd.DataFrame
    """For each task, the distance that the parameters moved and the accuracy that it reached."""
    layers: dict[str, tuple[Tensor, Tensor]]
    """For each weight matrix, flat: its importance, and its move during the last task."""

    def correlations(self) -> dict[str, float]:
        importance, change = self.perturbed["importance"], self.perturbed["change"]
        floor = importance[importance > 0].min()
        return {
            "R": importance.corr(change),
            "R, log importance": np.log(importance.clip(lower=floor)).corr(change),
            "rank correlation": importance.rank().corr(change.rank()),
        }


def analyse_all(results: list[Result], execution: Execution, weights: int) -> list[Analysis]:
    """Runs that kept no model are trained again, under `execution.out`."""
    analyses = []
    repeated = len({result.strategy for result in results}) < len(results)
    for result in results:
        label, spec = result.folder.name if repeated else result.strategy, spec_of(result)
        if not result.complete:
            raise ClbenchError(f"{result.folder} is {result.status}. Finish it first.")
        has_model = (result.folder / checkpoint.model_name(result.visits)).exists()
        if not has_model or not (kept := restore(result, execution, spec)).displacement:
            job = Job(spec, execution)
            if job.hash != result.record["hash"]:
                ConsoleProgress().message(f"{label}: its code or data has changed; using today's")
            _require_importance(job.rehearse(), result)
            result = job.execute(ConsoleProgress())
            kept = restore(result, execution, spec)
        analyses.append(_analyse(label, result, kept, weights))
    return analyses


def _require_importance(learner: Learner, result: Result) -> dict[str, Tensor]:
    """Sum the weights of the penalties that the strategies would put on one more task."""
    total: dict[str, Tensor] = {}
    for term in learner.next_terms():
        for name, weights in term.weights.items() if isinstance(term, Penalty) else ():
            total[name] = total.get(name, 0) + weights
    if not total:
        raise ClbenchError(f"{result.strategy} gives weights no importance, so can't be analysed.")
    return total


def _analyse(label: str, result: Result, kept: Restored, weights: int) -> Analysis:
    learner, order = kept.learner, result.record["order"]
    importance = _require_importance(learner, result)
    learned = [result.matrix.iat[visit, task] for visit, task in enumerate(order)]
    moves = pd.DataFrame(
        {"distance": kept.history.distances, "accuracy": learned}, result.matrix.index
    )
    layers = {
        name.removeprefix("network.").removesuffix(".weight"): (
            own.flatten(),
            kept.displacement[name].flatten(),
        )
        for name, own in importance.items()
        if own.ndim > 1 and name in kept.displacement
    }
    return Analysis(label, _perturb(learner, importance, weights), moves, layers)


@torch.no_grad()
def _perturb(learner: Learner, importance: dict[str, Tensor], count: int) -> pd.DataFrame:
    """Nudge single output weights up and down. That shifts one logit, so one pass serves all."""
    run = learner.run
    tasks = [run.tasks[index] for index in sorted(set(run.order[: run.visit]))]
    linear = [
        n
        for n, m in run.model.named_modules()
        if isinstance(m, nn.Linear) and f"{n}.weight" in importance
    ]
    if not linear or not all(isinstance(task, Classification) for task in tasks):
        raise ClbenchError("The analysis needs classification tasks and a linear output layer.")
    layer, weights = run.model.get_submodule(linear[-1]), importance[f"{linear[-1]}.weight"]
    chosen = torch.randperm(weights.numel(), generator=run.streams.host("perturbed"))[:count]
    outputs, units = torch.unravel_index(chosen.to(run.device), weights.shape)
    change = torch.zeros(len(chosen), dtype=torch.float64, device=run.device)
    seen: list[Tensor] = []
    with (
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])),
        inference(run.model),
    ):
        for task in tasks:
            assert isinstance(task, Classification)
            for batch in task.batches(task.scored):
                logits = run.model(batch.x, task.index)
                columns = outputs - (task.head.start if task.head else 0)
                gained = _gain(logits, batch.y, columns, seen.pop()[:, units])
                change += gained / len(task.scored) / len(tasks)
    return pd.DataFrame({"importance": weights[outputs, units].cpu(), "change": change.cpu()})


def _gain(logits: Tensor, labels: Tensor, columns: Tensor, activity: Tensor) -> Tensor:
    """Return, per weight, how many more examples are right, averaged over the two nudges."""
    in_head = (columns >= 0) & (columns < logits.shape[1])
    columns = columns.clamp(0, logits.shape[1] - 1)
    top, best = logits.topk(2)
    # The strongest of the other outputs, which the nudged one must beat.
    is_best = best[:, :1] == columns
    rival, rival_logit = (torch.where(is_best, t[:, 1:], t[:, :1]) for t in (best, top))
    right = torch.zeros(len(columns), dtype=torch.float64, device=logits.device)
    for nudge in (NUDGE, -NUDGE):
        answers = torch.where(logits[:, columns] + nudge * activity > rival_logit, columns, rival)
        right += (answers == labels[:, None]).sum(0) / 2
    return (right - (best[:, 0] == labels).sum()) * in_head


def binned(analyses: list[Analysis]) -> pd.DataFrame:
    """Count each layer's weights, and their distance moved, in bins of log importance.

    The paper's bins span the four decades up to 10. These span the four up to the runs' largest
    importances, and values beyond them go into the outer bins.
    """
    tops = [np.quantile(own.cpu(), _TOP_QUANTILE) for a in analyses for own, _ in a.layers.values()]
    top = np.ceil(np.log10(max(tops) or 1))
    edges, parts = np.logspace(top - _DECADES, top, _BINS + 1), []
    for analysis in analyses:
        for layer, (importance, moved) in analysis.layers.items():
            values = importance.cpu().double().numpy().clip(edges[0], edges[-1])
            squares = np.histogram(values, edges, weights=moved.cpu().double().numpy() ** 2)[0]
            columns = {
                "run": analysis.label,
                "layer": layer,
                "importance": np.sqrt(edges[:-1] * edges[1:]),
            }
            parts.append(
                pd.DataFrame(
                    columns
                    | {"weights": np.histogram(values, edges)[0], "distance": np.sqrt(squares)}
                )
            )
    return pd.concat(parts)
