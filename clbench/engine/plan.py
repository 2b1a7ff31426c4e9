"""Decide which optimisations a phase gets, from the kinds of term that it has."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, fields
from importlib.util import find_spec

import torch

from clbench.core import view as compaction
from clbench.core.model import Model
from clbench.core.optimizers import SGD, Adam
from clbench.core.phase import Phase
from clbench.core.terms import Edit, ExtraLoss, PathIntegral, Penalty, Term

_REFERENCE = "the reference engine was asked for"
_OTHER_DEVICE = "it is for another device"
_ALONE, _STACKED = "the run trains alone", "the run trains in a stack"
UNREMARKABLE = (_REFERENCE, _OTHER_DEVICE, _ALONE, _STACKED)
"""Reasons that say nothing about the method, so that progress lines leave them out."""

_OWN_CODE = "a strategy runs its own code in each step"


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
    cheap_dropout: Choice
    sparse_products: Choice
    cuda_graph: Choice
    stacking: Choice


def plan(model: Model, phase: Phase, terms: Sequence[Term], *, fast: bool, stack: bool) -> Plan:
    if not fast:
        return Plan(*[Choice(False, _REFERENCE)] * len(fields(Plan)))
    on_cpu = next(model.parameters()).device.type == "cpu"
    unfused = _against_fusion(phase, terms) or (None if on_cpu else _against_triton())
    varies = unfused or _against_repetition(model, phase, terms)
    unstacked = (varies or _against_stacking(model)) if stack else _ALONE
    no_kernel = _OTHER_DEVICE if not on_cpu else None if unstacked else _STACKED
    return Plan(
        _choose(_against_compaction(model, phase, terms), "fixed gates leave a live sub-network"),
        _choose(unfused, "the update is element-wise"),
        _choose(no_kernel, "masks come from a counter-based hash"),
        _choose(no_kernel, "products skip the zeros that ReLU, dropout and pooling leave"),
        _choose(_OTHER_DEVICE if on_cpu else varies, "every step is the same work on the device"),
        _choose(unstacked, "runs of one shape share their kernels"),
    )


def _choose(obstacle: str | None, reason: str) -> Choice:
    return Choice(not obstacle, obstacle or reason)


def _against_compaction(model: Model, phase: Phase, terms: Sequence[Term]) -> str | None:
    """Compaction is exact only if nothing can move a gated parameter."""
    if obstacle := compaction.obstacle(model, phase.task.index):
        return obstacle
    if has_code(phase, terms):
        return _OWN_CODE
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


def _against_fusion(phase: Phase, terms: Sequence[Term]) -> str | None:
    if type(phase.optimizer) not in (Adam, SGD):
        return "the kernel has only Adam and SGD"
    if PathIntegral("reward") in terms:
        return "the path integral is of reward"
    return None


def _against_triton() -> str | None:
    if not find_spec("triton"):
        return "Triton isn't installed"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton finds no C compiler"
    return None


def has_code(phase: Phase, terms: Sequence[Term]) -> bool:
    return bool(phase.objective) or any(isinstance(term, ExtraLoss | Edit) for term in terms)


def _against_repetition(model: Model, phase: Phase, terms: Sequence[Term]) -> str | None:
    """A graph or a stack runs Python's part of a step once, or once for all."""
    if has_code(phase, terms) or phase.until:
        return _OWN_CODE
    if not phase.task.static:
        return "the task isn't declared static"
    # A subclass may have changed `forward`, so the declaration isn't inherited.
    for part in (model.network, *model.modulators.values()):
        if not vars(type(part)).get("static"):
            return f"{type(part).__name__} isn't declared static"
    return None


def _against_stacking(model: Model) -> str | None:
    return None if getattr(model.network, "stackable", False) else "the network can't be stacked"
