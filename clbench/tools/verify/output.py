"""Verdicts as tables and as JUnit XML."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import get_args
from xml.etree import ElementTree

from clbench.tools.verify.rows import Row
from clbench.tools.verify.verdict import Reading, Verdict
from clbench.ui.tables import Table

_WORDS = ("strategy", "settings", "reads", "remark", "source")
_LONGEST_REMARK = 40


def tables(verdicts: Sequence[Verdict], target: str, *, sources: bool) -> list[Table]:
    """Return a table per scenario. `target` heads the column that ours is compared with."""
    found = []
    for scenario in dict.fromkeys(verdict.scenario for verdict in verdicts):
        own = [verdict for verdict in verdicts if verdict.scenario == scenario]
        long = list(dict.fromkeys(v.remark for v in own if len(v.remark) > _LONGEST_REMARK))
        rows = [
            {
                "strategy": v.strategy,
                "settings": v.settings,
                "tasks": str(v.tasks),
                target: "" if v.target is None else str(v.target),
                "±": f"{v.tolerance:.2f}",
                "ours": "" if v.ours is None else f"{v.ours:.2f}",
                "seeds": str(v.seeds or ""),
                "reads": v.reading,
                "remark": f"note {long.index(v.remark) + 1}" if v.remark in long else v.remark,
                "source": v.source if sources else "",
            }
            for v in own
        ]
        notes = [f"Note {number}: {remark}" for number, remark in enumerate(long, start=1)]
        found.append(Table(f"{scenario} against {target} values", rows, _WORDS, notes))
    return found


def commands(rows: Sequence[Row]) -> Table:
    """Say how to make each row's run, and what that takes."""
    lines = [
        {
            "command": row.command(),
            "hours": f"{row.published.hours:g}" if row.published.hours else "",
            "strengths": "untuned" if row.spec().untuned else "",
        }
        for row in rows
    ]
    note = "Hours are an estimate, for one seed on one CPU core."
    return Table("What is not run", lines, ("command", "strengths"), [note])


def summary(verdicts: Sequence[Verdict]) -> str:
    counts = Counter(verdict.reading for verdict in verdicts)
    readings = ", ".join(f"{counts[name]} {name}" for name in get_args(Reading) if counts[name])
    line = f"{readings}; {sum(verdict.fails for verdict in verdicts)} failing."
    return line if any(v.compared for v in verdicts) else f"{line} Nothing was compared."


def junit(suites: Mapping[str, Sequence[Verdict]]) -> bytes:
    """Only a reproduced row passes. One that proves less is skipped, as is a miss on record."""
    root = ElementTree.Element("testsuites")
    for name, verdicts in suites.items():
        failures = sum(v.fails for v in verdicts)
        skipped = sum(not v.fails and v.reading != "reproduced" for v in verdicts)
        counts = {"tests": len(verdicts), "failures": failures, "errors": 0, "skipped": skipped}
        attributes = {key: str(count) for key, count in counts.items()}
        suite = ElementTree.SubElement(root, "testsuite", attributes, name=name)
        for v in verdicts:
            case = ElementTree.SubElement(suite, "testcase", classname=v.scenario, name=v.name)
            measured = "" if v.ours is None else f" ours {v.ours:.2f} on {v.seeds} seeds against"
            text = f"{v.reading}:{measured} {v.target} ± {v.tolerance:.2f} ({v.source}). {v.remark}"
            if v.fails or v.reading != "reproduced":
                ElementTree.SubElement(case, "failure" if v.fails else "skipped", message=text)
            ElementTree.SubElement(case, "system-out").text = text
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)
