"""`clbench verify`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from clbench.cli import options
from clbench.errors import ClbenchError, unknown

_TIERS = ("ci", "nightly", "full")


def verify(
    tier: Annotated[
        str | None,
        Option(metavar="ci|nightly|full", help="Minutes, hours or everything. By default ci."),
    ] = None,
    scenario: Annotated[list[str] | None, Option(help="Only this scenario's rows.")] = None,
    strategy: Annotated[list[str] | None, Option(help="Only this combination's rows.")] = None,
    stored: Annotated[
        Path | None, Option("--from", help="Judge the runs in this folder, and train nothing.")
    ] = None,
    drift: Annotated[
        Path | None,
        Option(help="Retrain the start of these reference runs. Add --tier to check both."),
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail if the tier isn't all run.")] = False,
    markdown: Annotated[Path | None, Option(help="Write the tables to this file.")] = None,
    junit: Annotated[Path | None, Option(help="Write JUnit XML to this file.")] = None,
    seeds: Annotated[int | None, Option(min=1, help="Seeds per row, if not the row's own.")] = None,
    settings: options.Settings = None,
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    data_dir: options.DataDir = None,
    out: Annotated[
        Path | None,
        Option(help="Keep and reuse runs here. By default ci keeps none; others, results/verify."),
    ] = None,
    threads: options.Threads = None,
    jobs: options.Jobs = None,
) -> None:
    """Check, for each published number, whether it reproduces."""
    if tier and tier not in _TIERS:
        raise unknown("tier", tier, _TIERS)
    if stored and (drift or settings or seeds):
        raise ClbenchError("--from trains nothing, so it takes no --drift, --set or --seeds.")
    tier = tier or ("full" if stored else None if drift else "ci")
    given = options.parse_settings(settings)
    import tempfile

    from clbench.limits import require_runs

    require_runs(seeds or 1)

    from clbench.config.identity.contents import harness_digest
    from clbench.files import write_atomically
    from clbench.tools.stored_runs import gather
    from clbench.tools.verify import output
    from clbench.tools.verify.checks import Verification
    from clbench.tools.verify.verdict import Verdict
    from clbench.ui.terminal import show

    folder = stored or drift
    runs, unread = gather(folder) if folder else ([], [])
    references = runs if drift else None
    checks = Verification(scenario or [], strategy or [], tier, references, strict=strict)
    drifted: list[Verdict] = []
    if stored:
        published = checks.of_stored(runs)
    else:
        with tempfile.TemporaryDirectory(prefix="clbench-") as scratch:
            # Long tiers must resume, but never from runs that another version of the engine made.
            kept = (
                Path(scratch) if tier in ("ci", None) else Path("results/verify", harness_digest())
            )
            choices = {
                "out": out or kept,
                "data_dir": data_dir,
                "device": device,
                "engine": engine,
                "threads": threads,
            }
            published, drifted = checks.of_training(seeds, given, choices, jobs)

    suites = {"published": published, "reference": drifted}
    verdicts = published + drifted
    # The files come first, as a closed pipe ends the printing.
    if markdown:
        tables = [t for name, own in suites.items() for t in output.tables(own, name, sources=True)]
        if missing := checks.not_run(published):
            tables.append(output.commands(missing))
        parts = [f"{output.summary(verdicts)}\n", *(table.markdown() for table in tables)]
        write_atomically(markdown, "\n".join(parts))
    if junit:
        write_atomically(junit, output.junit({name: own for name, own in suites.items() if own}))
    for target, own in suites.items():
        for table in output.tables(own, target, sources=False):
            show(*table.for_terminal())
    show("", *checks.warnings, *unread, output.summary(verdicts))
    # A run that can't be read might have been a miss.
    fails = any(verdict.fails for verdict in verdicts) or (strict and bool(unread))
    if fails or not any(verdict.compared for verdict in verdicts):
        raise Exit(1)
