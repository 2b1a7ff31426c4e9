"""A whole verification: what was selected, and its verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from clbench.config.spec import require_known
from clbench.config.study import is_selected
from clbench.errors import ClbenchError
from clbench.limits import require_runs
from clbench.results import Result
from clbench.tools.verify import rows
from clbench.tools.verify.drift import DriftCheck
from clbench.tools.verify.training import key_of, train
from clbench.tools.verify.verdict import Verdict


class Verification:
    def __init__(
        self,
        scenarios: Sequence[str],
        strategies: Sequence[str],
        tier: str | None,
        references: Sequence[Result] | None,
        *,
        strict: bool,
    ) -> None:
        """With no `tier`, check only drift; with no `references`, only published numbers."""
        self.tier, self.strict = tier, strict
        self.warnings: list[str] = []
        cards = dict(rows.cards(scenarios, self.warnings))
        self.rows = [
            rows.Row(name, row, card.data)
            for name, card in cards.items()
            for row in card.published
            if tier and is_selected(row.strategy, strategies)
        ]
        self.drifts = [
            DriftCheck(name, drift, references)
            for name, card in cards.items()
            for drift in card.drift
            if references is not None and is_selected(drift.strategy, strategies)
        ]
        if not self.rows and not self.drifts:
            listed = {row.strategy for card in cards.values() for row in card.published}
            raise ClbenchError(
                "Nothing is on record for that selection. "
                f"Published strategies: {', '.join(sorted(listed)) or 'none'}."
            )

    def _in_tier(self, row: rows.Row) -> bool:
        return bool(self.tier and row.is_in(self.tier))

    def of_stored(self, results: Sequence[Result]) -> list[Verdict]:
        return [verdict for row in self.rows for verdict in self._judged(row, results)]

    def of_training(
        self, seeds: int | None, given: Mapping[str, Any], choices: dict[str, Any], jobs: int | None
    ) -> tuple[list[Verdict], list[Verdict]]:
        """Train, and return the verdicts on published numbers and on drift."""
        require_runs((seeds or 1) * sum(map(self._in_tier, self.rows)))
        needs = [
            [replace(row.spec(), seed=seed) for seed in range(seeds or row.published.seeds)]
            if self._in_tier(row)
            else []
            for row in self.rows
        ]
        drift_needs = [check.spec() for check in self.drifts]
        specs = [spec for own in needs for spec in own] + [spec for spec in drift_needs if spec]
        require_known(given, {key for spec in specs for key in spec.config()})
        outcomes, skipped = train(specs, given, choices, jobs)

        published = []
        for row, own in zip(self.rows, needs, strict=True):
            found = [outcomes[key] for key in map(key_of, own) if key in outcomes]
            if errors := [outcome.error for outcome in found if outcome.error]:
                published.append(
                    replace(row.without_result(errors[0], fails=True), reading="failed")
                )
            elif own and not found:
                published.append(row.without_result(skipped[key_of(own[0])], fails=self.strict))
            else:
                published += self._judged(row, [o.result for o in found if o.result])
        drift = []
        for check, spec in zip(self.drifts, drift_needs, strict=True):
            key = spec and key_of(spec)
            outcome = outcomes.get(key)
            results = [outcome.result] if outcome and outcome.result else []
            error = outcome.error if outcome else None
            why_not = error or skipped.get(key, "")
            drift += check.verdicts(results, why_not, strict=self.strict or bool(error))
        return published, drift

    def not_run(self, verdicts: Sequence[Verdict]) -> list[rows.Row]:
        lacking = ("not run", "too few seeds")
        missing = {(v.scenario, v.name) for v in verdicts if v.reading in lacking}
        return [row for row in self.rows if (row.scenario, row.without_result("").name) in missing]

    def _judged(self, row: rows.Row, results: Sequence[Result]) -> list[Verdict]:
        if not self._in_tier(row):
            return [row.without_result(f"in the {row.published.tier} tier")]
        return [
            replace(verdict, fails=True) if self.strict and not verdict.compared else verdict
            for verdict in rows.verdicts(row, results)
        ]
