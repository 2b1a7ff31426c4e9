"""Errors whose message is meant for the user. The command line shows them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class ClbenchError(Exception):
    """A problem that one line explains."""


class Refused(ClbenchError):
    """A strategy can't work with this scenario, or with another strategy."""


class MissingData(ClbenchError):
    """A data set is neither on disk nor downloadable."""


class Diverged(ClbenchError):
    """Training produced a NaN or an infinity."""


def unknown(kind: str, name: str, known: Iterable[str]) -> ClbenchError:
    """Return the error for a misspelt name, with the nearest name or else all of them."""
    names = sorted(known)
    folded = {known.lower(): known for known in names}
    if nearest := get_close_matches(name.lower(), folded, n=1):
        return ClbenchError(f"Unknown {kind} {name!r}. Did you mean {folded[nearest[0]]!r}?")
    return ClbenchError(f"Unknown {kind} {name!r}. Choose from: {', '.join(names) or 'none'}.")


def require_extra(extra: str, module: str) -> None:
    if find_spec(module) is None:
        raise ClbenchError(
            f"This needs {module}, from the {extra!r} extra. In clbench's source folder, run: "
            f"pip install '.[{extra}]'"
        )
