"""Drift: retrain the first tasks of a reference run, and compare within seed noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from clbench.config.card import Drift
from clbench.config.spec import Resolver, Spec
from clbench.results import Result
from clbench.tools.stored_runs import one_per_seed, versions
from clbench.tools.verify.published import differences, is_run_of
from clbench.tools.verify.verdict import Verdict, reading_of
from clbench.ui.tables import pairs

_COMPARED = ("average_accuracy", "learning_accuracy")


@dataclass(frozen=True)
class DriftCheck:
    scenario: str
    drift: Drift
    references: Sequence[Result]

    def _expected(self) -> Spec:
        resolver = Resolver(self.scenario, self.drift.strategy)
        return resolver.resolve(self.drift.settings, tasks=self.drift.tasks)

    def _matching(self, results: Sequence[Result], data: str | None) -> list[Result]:
        """Return the newest version's runs of this protocol, by seed."""
        found = [
            result
            for result in results
            if is_run_of(result, self.scenario, self.drift.strategy)
            and result.visits >= self.drift.tasks
            and not differences(result, self._expected(), data)
        ]
        latest = one_per_seed(versions(found)[0]) if found else []
        return [result.first(self.drift.tasks) for result in latest]

    def spec(self) -> Spec | None:
        """Return the run to retrain: today's defaults, with the reference's seed."""
        references = self._matching(self.references, None)
        return replace(self._expected(), seed=references[0].seed) if references else None

    def verdicts(self, results: Sequence[Result], why_not: str, *, strict: bool) -> list[Verdict]:
        drift = self.drift
        where = self.scenario, drift.strategy, pairs(drift.settings), drift.tasks
        blank = Verdict(*where, "our reference run", None, "not run", tolerance=drift.tolerance)
        if not (references := self._matching(self.references, None)):
            return [replace(blank, remark="no reference run has this protocol", fails=strict)]
        reference = references[0]
        ours = [
            r for r in self._matching(results, reference.record["data"]) if r.seed == reference.seed
        ]
        if not ours:
            return [replace(blank, remark=why_not or "another protocol or data", fails=strict)]
        found = []
        for metric in _COMPARED:
            target, value = (100 * (run.metrics[metric] or 0) for run in (reference, ours[0]))
            reading = reading_of(value, target, drift.tolerance)
            measured = replace(blank, target=round(target, 2), ours=value, reading=reading, seeds=1)
            label = f"{blank.settings} ({metric.replace('_', ' ')})".strip()
            found.append(replace(measured, settings=label, fails=reading != "reproduced"))
        return found
