"""Decide which optimisations a phase gets, from the kinds of term that it has."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from clbench.engine import compaction
from clbench.model import Model
from clbench.optimizers import SGD, Adam
from clbench.phase import Phase
from clbench.terms import Edit, ExtraLoss, PathIntegral, Penalty, Term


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


def plan(model: Model, phase: Phase, terms: Sequence[Term], *, fast: bool) -> Plan:
    if not fast:
        return Plan(*[Choice(False, "the reference engine was asked for")] * 4)
    on_cpu = next(model.parameters()).device.type == "cpu"
    no_kernel = None if on_cpu else "its kernel is for the CPU"
    return Plan(
        _choose(_against_compaction(model, phase, terms), "fixed gates leave a live sub-network"),
        _choose(no_kernel or _against_fusion(phase, terms), "the update is element-wise"),
        _choose(no_kernel, "masks come from a counter-based hash"),
        _choose(no_kernel, "products skip the zeros that ReLU, dropout and pooling leave"),
    )


def _choose(obstacle: str | None, reason: str) -> Choice:
    return Choice(not obstacle, obstacle or reason)


def _against_compaction(model: Model, phase: Phase, terms: Sequence[Term]) -> str | None:
    """Compaction is exact only if nothing can move a gated parameter."""
    if obstacle := compaction.obstacle(model, phase.task.index):
        return obstacle
    if phase.objective or any(isinstance(term, ExtraLoss | Edit) for term in terms):
        return "a strategy runs its own code in each step"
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
