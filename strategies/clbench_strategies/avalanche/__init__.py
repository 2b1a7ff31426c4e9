"""Avalanche's strategies, as `avalanche:Name`. Their settings are Avalanche's own arguments."""

from dataclasses import dataclass
from typing import Any, Literal

from clbench import ClbenchError, Refused, Run, option
from clbench_strategies.avalanche.bridge import AvalancheStrategy

__all__ = [
    "AGEM",
    "DER",
    "ER_ACE",
    "EWC",
    "GEM",
    "MAS",
    "GDumb",
    "LwF",
    "Naive",
    "Replay",
    "SynapticIntelligence",
]

_LAMBDAS = (0.01, 0.1, 1, 10, 100, 1000)


class Naive(AvalancheStrategy):
    """Avalanche's fine-tuning."""


@dataclass
class EWC(AvalancheStrategy):
    """Avalanche's EWC, which squares each batch's mean gradient."""

    ewc_lambda: float = option(1.0, "The penalty's strength.", ge=0, grid=_LAMBDAS)
    mode: Literal["separate", "online"] = option("separate", "One penalty per task, or one in all.")
    decay_factor: float | None = option(None, "The decay that the online mode needs.", ge=0, le=1)

    def __post_init__(self) -> None:
        if (self.mode == "online") != (self.decay_factor is not None):
            raise ClbenchError("EWC.mode=online and EWC.decay_factor must be given together.")


@dataclass
class SynapticIntelligence(AvalancheStrategy):
    """Avalanche's SI, which integrates the penalty's gradient too, and caps importance."""

    si_lambda: float = option(1.0, "The penalty's strength.", ge=0, grid=_LAMBDAS)
    eps: float = option(1e-7, "The damping.", gt=0)

    def build(self, **common: Any) -> Any:
        from clbench_strategies.avalanche.session import CopySnapshots

        strategy = super().build(**common)
        strategy.plugins.insert(1, CopySnapshots(strategy.plugins[0]))
        return strategy


@dataclass
class MAS(AvalancheStrategy):
    """Avalanche's memory aware synapses."""

    lambda_reg: float = option(1.0, "The penalty's strength.", ge=0, grid=_LAMBDAS)
    alpha: float = option(0.5, "The weight of past importance against the new.", ge=0, le=1)


@dataclass
class LwF(AvalancheStrategy):
    """Avalanche's learning without forgetting."""

    alpha: float = option(1.0, "The distillation's weight.", ge=0, grid=(0.1, 0.3, 1, 3))
    temperature: float = option(2.0, "Softens both distributions.", gt=0)


@dataclass
class Replay(AvalancheStrategy):
    """Avalanche's experience replay."""

    mem_size: int = option(200, "Stored examples in all.", ge=1)


@dataclass
class GDumb(Replay):
    """Avalanche's GDumb, which retrains from scratch on its buffer alone."""


@dataclass
class GEM(AvalancheStrategy):
    """Avalanche's gradient episodic memory."""

    patterns_per_exp: int = option(200, "Stored examples per task.", ge=1)
    memory_strength: float = option(0.5, "The margin toward backward transfer.", ge=0)


@dataclass
class AGEM(AvalancheStrategy):
    """Avalanche's averaged gradient episodic memory."""

    patterns_per_exp: int = option(200, "Stored examples per task.", ge=1)
    sample_size: int = option(256, "Stored examples used per step.", ge=1)

    def setup(self, run: Run) -> None:
        if self.sample_size < len(run.order):
            raise Refused(f"sample_size must give each of the {len(run.order)} tasks an example")
        super().setup(run)


class _MixedIntoBatches(Replay):
    one_head_only = True

    def build(self, **common: Any) -> Any:
        """Avalanche replays nothing while it has fewer examples than it wants for a step."""
        strategy = super().build(**common)
        wanted, policy = strategy.batch_size_mem, strategy.storage_policy
        store = policy.update

        def store_and_fit(*arguments: Any, **named: Any) -> None:
            store(*arguments, **named)
            strategy.batch_size_mem = min(wanted, len(policy.buffer)) or wanted

        policy.update = store_and_fit
        return strategy


@dataclass
class DER(_MixedIntoBatches):
    """Avalanche's dark experience replay; with beta above zero, DER++."""

    batch_size_mem: int | None = option(None, "Stored examples per step, if not the batch.", ge=1)
    alpha: float = option(0.1, "The weight of matching stored logits.", ge=0, grid=(0.1, 0.3, 1))
    beta: float = option(0.5, "The weight of the loss on stored labels.", ge=0)


@dataclass
class ER_ACE(_MixedIntoBatches):
    """Avalanche's replay with asymmetric cross-entropy."""

    batch_size_mem: int = option(10, "Stored examples used per step.", ge=1)
