"""Decide which optimisations a phase gets, from the kinds of term that it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

import torch

from clbench.core import view
from clbench.core.model import Model
from clbench.core.network import has_hooks, is_static
from clbench.core.optimizers import Descent
from clbench.core.phase import Phase
from clbench.core.terms import Edit, ExtraLoss, Penalty, Periodic, Term
from clbench.engine.hardware import Hardware

_REFERENCE = "the reference engine was asked for"
_OTHER_DEVICE = "it is for another device"
_ALONE, _STACKED = "the run trains alone", "the run trains in a stack"
_NOTHING_TRAINS = "no parameter trains"
_SHORT_CUTS = "on a CPU, the network's own short cuts are faster"
UNREMARKABLE = (_REFERENCE, _OTHER_DEVICE, _ALONE, _STACKED, _SHORT_CUTS, _NOTHING_TRAINS)
"""Reasons that say nothing about the method, so that progress lines leave them out."""

_UNDECLARED = "isn't declared static"
_FEWEST_STEPS = 10  # Recording again costs more than fewer replays would save.


@dataclass(frozen=True)
class Choice:
    """Whether an optimisation is used, and why."""

    used: bool
    reason: str

    def __bool__(self) -> bool:
        return self.used


@dataclass(frozen=True)
class Plan:
    compaction: Choice
    fused_update: Choice
    triton: Choice
    sparse_products: Choice
    capture: Choice
    stacking: Choice


def plan(
    model: Model,
    phase: Phase,
    terms: Sequence[Term],
    hardware: Hardware,
    setbacks: Mapping[str, Choice],
    *,
    fast: bool,
    stack: bool,
) -> Plan:
    """`setbacks` are the choices that have already failed in this run."""
    if not fast:
        return Plan(*[Choice(False, _REFERENCE)] * len(fields(Plan)))
    on_cpu, trained = not hardware.graph, _trained(model, phase)
    unfused = _against_fusion(phase, trained)
    varies = (unfused if trained else None) or _against_capture(model, phase, terms)
    if "capture" in setbacks:
        varies = varies or setbacks["capture"].reason
    unstacked = varies if stack else _ALONE
    stacked = not unstacked and "stacking" not in setbacks
    if on_cpu and not stacked and any(getattr(m, "reads_values", False) for m in model.modules()):
        varies = varies or _SHORT_CUTS
    no_products = _OTHER_DEVICE if not on_cpu else _STACKED if stacked else None
    chosen = Plan(
        _choose(_against_compaction(model, phase, terms), "fixed gates leave a live sub-network"),
        _choose(unfused, "the update is element-wise"),
        _choose(_OTHER_DEVICE if on_cpu else None, "the update and dropout are a launch each"),
        _choose(no_products, "products skip the zeros that ReLU, dropout and pooling leave"),
        _choose(varies, "every step is the same operations"),
        _choose(unstacked, "runs of one shape share their kernels"),
    )
    return replace(chosen, **{name: own for name, own in setbacks.items() if getattr(chosen, name)})


def _choose(obstacle: str | None, reason: str) -> Choice:
    return Choice(not obstacle, obstacle or reason)


def _against_compaction(model: Model, phase: Phase, terms: Sequence[Term]) -> str | None:
    """Compaction is exact only if nothing can move a gated parameter."""
    if obstacle := view.obstacle(model, phase.task.index):
        return obstacle
    if has_code(phase, terms):
        return "a strategy runs its own code on the model"
    if phase.source:
        return "the batches may hold other tasks' examples"
    if not phase.optimizer.elementwise:
        return "the optimiser isn't element-wise"
    if phase.carry_optimizer and phase.optimizer.moments:
        return "the optimiser's state is carried between tasks"
    for term in terms:
        if isinstance(term, Penalty) and term.anchor is not None:
            for name in term.weights:
                if not torch.equal(term.anchor[name], model.get_parameter(name)):
                    return "a penalty is anchored elsewhere than at the task's start"
    return None


def _trained(model: Model, phase: Phase) -> list[torch.Tensor]:
    chosen = None if phase.parameters is None else set(phase.parameters)
    named = model.named_parameters()
    return [p for name, p in named if p.requires_grad and (chosen is None or name in chosen)]


def _against_fusion(phase: Phase, trained: Sequence[torch.Tensor]) -> str | None:
    if not trained:
        return _NOTHING_TRAINS
    if type(phase.optimizer).change is not Descent.change:
        return "the optimiser has a rule of its own"
    if {parameter.dtype for parameter in trained} not in ({torch.float32}, {torch.float64}):
        return "the parameters aren't all in single or all in double precision"
    return None


def has_code_in_steps(phase: Phase, terms: Sequence[Term]) -> bool:
    return bool(phase.objective) or any(isinstance(term, ExtraLoss | Edit) for term in terms)


def has_code(phase: Phase, terms: Sequence[Term]) -> bool:
    return has_code_in_steps(phase, terms) or any(isinstance(term, Periodic) for term in terms)


def _against_capture(model: Model, phase: Phase, terms: Sequence[Term]) -> str | None:
    """A replay runs none of the step's Python, so all of that must be declared static."""
    for term in terms:
        if isinstance(term, ExtraLoss | Edit) and not term.static:
            return f"an {type(term).__name__} {_UNDECLARED}"
        if isinstance(term, Periodic) and term.every < min(_FEWEST_STEPS, phase.steps):
            return f"a Periodic acts more often than every {_FEWEST_STEPS} steps"
    if phase.objective and not phase.static:
        return f"the phase's objective {_UNDECLARED}"
    if phase.until and not phase.until_every:
        return "the phase asks after every step whether to end"
    if not phase.task.static:
        return f"the task {_UNDECLARED}"
    if has_hooks(model):
        return "the model has hooks"
    for part in (model.network, *model.modulators.values()):
        if not is_static(part):
            return f"{type(part).__name__} {_UNDECLARED}"
    return None
