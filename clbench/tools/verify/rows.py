"""Select published rows, and set results beside them."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import get_args

from clbench.config import plugins
from clbench.config.card import Card, Published, Tier, card_of
from clbench.config.spec import Resolver, Spec
from clbench.errors import ClbenchError
from clbench.results import Result
from clbench.tools.stored_runs import newest, one_per_seed, version_name, versions
from clbench.tools.verify.published import differences, is_run_of
from clbench.tools.verify.verdict import Verdict, judge
from clbench.ui.tables import pairs


@dataclass(frozen=True)
class Row:
    scenario: str
    published: Published
    data: str | None

    def is_in(self, tier: str) -> bool:
        return get_args(Tier).index(self.published.tier) <= get_args(Tier).index(tier)

    def spec(self) -> Spec:
        row = self.published
        return Resolver(self.scenario, row.strategy).resolve(row.settings, tasks=row.after_tasks)

    def command(self) -> str:
        row = self.published
        words = ["clbench", "run", "--scenario", self.scenario, "--strategy", row.strategy]
        for key, value in row.settings.items():
            words += ["--set", f"{key}={value}"]
        words += ["--tasks", str(row.after_tasks)]
        return shlex.join(words + ["--seeds", str(row.seeds)] * (row.seeds > 1))

    def without_result(self, remark: str, *, fails: bool = False) -> Verdict:
        row = self.published
        where = self.scenario, row.strategy, pairs(row.settings), row.after_tasks, row.source
        tolerance = row.tolerance_for(row.seeds)
        return Verdict(*where, row.percent, "not run", None, tolerance, 0, remark, fails)


def cards(scenarios: Sequence[str], warnings: list[str]) -> Iterator[tuple[str, Card]]:
    """Yield the named scenarios' cards, or else those of all that load."""
    for name in scenarios or plugins.names("scenario"):
        try:
            card = card_of(plugins.load("scenario", name))
        except ClbenchError as error:
            if scenarios:
                raise
            warnings.append(str(error))
        else:
            yield name, card


def verdicts(row: Row, results: Sequence[Result]) -> list[Verdict]:
    """Judge each configuration that has the row's protocol. Only seeds are averaged."""
    published = row.published
    own = [result for result in results if is_run_of(result, row.scenario, published.strategy)]
    if not own:
        return [row.without_result("no run")]
    expected, remark = row.spec(), ""
    shipped = {key: expected.config()[key] for key in expected.grids()}
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in own:
        if changed := differences(result, expected, row.data):
            remark = remark or f"only runs with a changed protocol, such as {changed[0]}"
        elif result.status == "failed" or _percent(result, published.after_tasks) is not None:
            retuned = {
                k: result.config[k] for k, v in shipped.items() if result.config.get(k, v) != v
            }
            groups[json.dumps(retuned)].append(result)
        else:
            remark = f"no run has a full row after task {published.after_tasks}"
    found = []
    for key, runs in sorted(groups.items()):
        for version in (tied := newest(versions(runs))):
            code = {"code": version_name(version)} if len(tied) > 1 else {}
            found.append(_verdict(row, json.loads(key) | code, one_per_seed(version)))
    return found or [row.without_result(remark)]


def _percent(result: Result, visits: int) -> float | None:
    average = result.first(visits).metrics["average_accuracy"] if result.visits >= visits else None
    return None if average is None else 100 * average


def _verdict(row: Row, retuned: dict[str, object], runs: list[Result]) -> Verdict:
    settings, percents = pairs(row.published.settings | retuned), []
    for run in runs:
        if (percent := _percent(run, row.published.after_tasks)) is None:
            failure = row.without_result(run.record["error"], fails=True)
            return replace(failure, settings=settings, reading="failed")
        percents.append(percent)
    reading, fails, remark = judge(row.published, percents)
    return replace(
        row.without_result(remark, fails=fails),
        settings=settings,
        reading=reading,
        ours=fmean(percents),
        tolerance=row.published.tolerance_for(len(percents)),
        seeds=len(percents),
    )
