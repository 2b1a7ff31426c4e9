"""A model with its strategies: it learns one visit at a time, and can be saved."""

import dataclasses
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn

from clbench.config.spec import Spec, fresh_strategies
from clbench.core import settings
from clbench.core.model import Model, start_training
from clbench.core.phase import Phase, Trace
from clbench.core.run import Run
from clbench.core.scenario import Curriculum
from clbench.core.strategy import Strategy
from clbench.core.streams import Streams
from clbench.core.task import Task
from clbench.core.terms import Term
from clbench.engine.driver import alone
from clbench.engine.hardware import hardware_of
from clbench.engine.layers import fast_layers
from clbench.engine.plan import Plan, plan
from clbench.engine.step import require_finite
from clbench.engine.update import OptimizerState
from clbench.engine.work import Coroutine, Engine, Observer, PhaseCheckpoint, Work
from clbench.errors import Diverged, Refused
from clbench.runs import snapshot, structure
from clbench.runs.execution import Execution
from clbench.runs.frozen import FrozenWeights, frozen_in
from clbench.runs.memory import require_room
from clbench.runs.scorer import Scorer

_REHEARSED_STEPS = 2
_Phases = Generator[Phase | None, None, None]


class Watcher(Observer):
    """Is told what a learner does. It must not change anything."""

    def phase_started(self, phase: Phase) -> None: ...

    def waited(self, seconds: float) -> None:
        """Time that went to other runs while a phase was pending."""

    def phase_ended(self, phase: Phase, trace: Trace) -> None: ...

    def phase_abandoned(self) -> None:
        """The latest phase diverged, and the strategy goes on with another."""

    def checkpoint(self, phase_number: int) -> PhaseCheckpoint | None:
        """Return where this visit's phase keeps its state, if it is saved while under way."""
        return None


def _delegating(phases: Iterable[Phase]) -> _Phases:
    """Make any iterable take `throw`, and end with None."""
    yield from phases
    yield None


class Learner:
    def __init__(
        self, spec: Spec, curriculum: Curriculum, execution: Execution, *, rehearsal: bool = False
    ) -> None:
        self.spec = spec
        self.strategies = fresh_strategies(spec)
        self._settings = {name: settings.values(s) for name, s in self.strategies.items()}
        self.optimizer_states: dict[str, OptimizerState] = {}
        streams, fast = Streams(spec.seed, execution.device), execution.engine != "reference"
        self.run = Run(spec.scenario, curriculum.tasks, curriculum.order, streams, fast, rehearsal)
        self.engine = Engine(hardware_of(execution.device.type), fast, execution.stacked)
        self.run.combined = len(self.strategies) > 1
        self.run.layers = partial(fast_layers, products=fast and not self.engine.hardware.graph)
        require_room(self._build_network, self.run.build_network, execution.device, spec.label)
        network = self._build_network().to(execution.device, execution.dtype)
        start_training(network)
        frozen = frozen_in(network)
        self.run.model = Model(network, [task.head for task in curriculum.tasks], execution.device)
        for name, strategy in self.strategies.items():
            with self._hook(name, "setup"):
                strategy.setup(self.run)
        self._as_built = structure.outline(self.run.model)
        self._frozen = FrozenWeights(self.run.model, frozen)

    @property
    def scorer(self) -> Scorer:
        _, owner = self._owner("infer_tasks")
        infer = partial(owner.infer_tasks, self.run) if owner.overrides("infer_tasks") else None
        return Scorer(self.run, infer, partial(self._naming, self.spec.strategy_name))

    def _owner(self, hook: str) -> tuple[str, Strategy]:
        owners = [item for item in self.strategies.items() if item[1].overrides(hook)]
        return (owners or list(self.strategies.items()))[0]

    def _build_network(self) -> nn.Module:
        name, owner = self._owner("network")
        with self._naming(name), self.run.streams.globally("network"):
            return owner.network(self.run)

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Refused as reason:
            raise Refused(f"{name} can't run on {self.spec.scenario_name}: {reason}.") from None

    @contextmanager
    def _hook(self, name: str, purpose: str) -> Iterator[None]:
        modes = [(part, part.training) for part in self.run.model.modules()]
        with self._naming(name), self._seeded(f"{type(self.strategies[name]).__name__}/{purpose}"):
            yield
        if not self.run.model.training:  # A forgotten `eval()` would turn dropout off for good.
            for part, training in modes:
                part.training = training

    def _seeded(self, purpose: str) -> AbstractContextManager[None]:
        return self.run.streams.globally(purpose, self.run.visit)

    def learn(self, watcher: Watcher) -> int:
        """Train the next visit, and return the number of steps that it took."""
        return alone(self.learning(watcher))

    def learning(self, watcher: Watcher) -> Coroutine[int]:
        run = self.run
        task = run.tasks[run.order[run.visit]]
        if not any(strategy.sees_all_tasks for strategy in self.strategies.values()):
            run.model.open_outputs = task.open_outputs
        name, owner = self._owner("learn")
        if owner.overrides("learn"):
            with self._hook(name, "learn"):
                steps = owner.learn(run, task)
            require_finite(list(run.model.parameters()), task.name)
        else:
            steps = yield from self._training_phases(task, watcher)
        run.visit += 1
        if run.rehearsal and not task.rewarded:  # A model that can't be scored is refused at once.
            with self.scorer.predicting(task, run.model, "") as predict:
                predict(task.sample(2, run.generator("rehearsal"), predict).x)
        if run.rehearsal and run.scenario.measures:
            self.scorer.score(task)
        return steps

    def _training_phases(self, task: Task, watcher: Watcher) -> Coroutine[int]:
        phases, number, steps = self._phases(task), 0, 0
        failure: Diverged | None = None
        while phase := self._next_phase(phases, number, failure):
            if failure:
                watcher.phase_abandoned()
            try:
                steps += yield from self._training(phase, number, watcher)
                failure = None
            except Diverged as error:
                failure = error
            number += 1
        if failure:
            raise failure
        return steps

    def _phases(self, task: Task) -> _Phases:
        name, owner = self._owner("phases")
        with self._hook(name, "phases"):
            return _delegating(owner.phases(self.run, task))

    def _next_phase(
        self, phases: _Phases, number: int, failure: Diverged | None = None
    ) -> Phase | None:
        """Run the owner's code up to its next `yield`. A failure is raised at its last one."""
        with self._hook(self._owner("phases")[0], f"phases/{number}"):
            return phases.throw(failure) if failure else next(phases)

    def _terms(self, phase: Phase, number: int) -> list[Term]:
        terms: list[Term] = []
        for name, strategy in self.strategies.items():
            with self._hook(name, f"terms/{number}"):
                terms += strategy.terms(self.run, phase) or ()
        return terms

    def _coming(self, task: Task) -> Iterator[tuple[Phase, list[Term]]]:
        """Yield a visit's phases with their terms, and train none."""
        phases, number = self._phases(task), 0
        while phase := self._next_phase(phases, number):
            yield phase, self._terms(phase, number)
            number += 1

    def next_terms(self) -> list[Term]:
        """Return what the strategies would add to the last task if it came again."""
        last = self.run.tasks[self.run.order[self.run.visit - 1]]
        return [term for _, terms in self._coming(last) for term in terms]

    def can_stack(self) -> bool:
        """Return whether the next visit could train in a stack. Hooks run, so ask a throwaway."""
        run = self.run
        if any(strategy.overrides("learn") for strategy in self.strategies.values()):
            return False
        run.rehearsal = True
        coming = self._coming(run.tasks[run.order[min(run.visit, len(run.order) - 1)]])
        return all(self._plan(phase, terms, stack=True).stacking for phase, terms in coming)

    def _plan(self, phase: Phase, terms: Sequence[Term], *, stack: bool) -> Plan:
        engine, model = self.engine, self.run.model
        return plan(
            model, phase, terms, engine.hardware, engine.setbacks, fast=engine.fast, stack=stack
        )

    def _training(self, phase: Phase, number: int, watcher: Watcher) -> Coroutine[int]:
        run = self.run
        if run.rehearsal:
            phase = dataclasses.replace(phase, steps=min(phase.steps, _REHEARSED_STEPS))
        terms = self._terms(phase, number)
        chosen, state = self._plan(phase, terms, stack=self.engine.stack), OptimizerState()
        if phase.carry_optimizer:
            state = self.optimizer_states.setdefault(phase.name, state)
        watcher.planned(phase, chosen)
        watcher.phase_started(phase)
        place = run.streams, run.visit, number, watcher, watcher.checkpoint(number)
        work = Work(run.model, phase, terms, chosen, self.engine, state, *place)
        trace = yield work
        watcher.waited(work.waited)
        for name, strategy in self.strategies.items():
            with self._hook(name, f"consolidate/{number}"):
                strategy.consolidate(run, phase, trace)
        watcher.phase_ended(phase, trace)
        return trace.steps

    def _memories(self) -> dict[str, dict[str, Any]]:
        """Return all that each strategy holds, but for settings that can't have changed."""
        return {
            name: {
                key: value
                for key, value in vars(strategy).items()
                if isinstance(value, dict | list | set)
                or value is not self._settings[name].get(key, dataclasses.MISSING)
            }
            for name, strategy in self.strategies.items()
        }

    def kept_bytes(self) -> int | None:
        """Return the size of what the strategies hold beyond the network, if it can be told."""
        return snapshot.size([self._memories(), self.run.model.modulators.state_dict()], self.run)

    def save(self, **extra: Any) -> snapshot.Snapshot:
        optimizers = {name: vars(state) for name, state in self.optimizer_states.items()}
        state: dict[str, Any] = {"visit": self.run.visit, "model": self.run.model.state_dict()}
        state["flags"] = snapshot.flags_of(self.run.model)
        memories = {k: v for k, v in self._memories().items() if self.strategies[k].resumable}
        state |= {"optimizers": optimizers, "strategies": memories}
        return self._frozen.left_out(snapshot.take(state | extra, self.run, self._as_built))

    def restore(self, saved: snapshot.Snapshot) -> dict[str, Any]:
        """Load a snapshot into a learner that has only been set up, and return all that it held."""
        saved = self._frozen.put_back(saved)
        state = snapshot.revive(saved, {"strategies": self._memories()}, self.run)
        self.run.visit = state["visit"]
        self.run.model.load_state_dict(state["model"])
        snapshot.set_flags(self.run.model, state["flags"])
        self.optimizer_states = {k: OptimizerState(**v) for k, v in state["optimizers"].items()}
        for name, memory in state["strategies"].items():
            vars(self.strategies[name]).update(memory)
        return state
