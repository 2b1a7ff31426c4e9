"""The git commit of a user's plugin. It is recorded, and is no part of the identity."""

import json
import subprocess
from functools import cache
from pathlib import Path

from clbench.config import plugins
from clbench.config.identity import origin
from clbench.results.schema import Commit

_GIT_SECONDS = 10


@cache
def commit_of(kind: plugins.Kind, plugin: type) -> Commit | None:
    """This is cached, as a later commit doesn't change the code that runs."""
    points = plugins.registered(kind).get(plugins.name_of(kind, plugin).partition(":")[0], ())
    place = origin.place_of(plugin.__module__)
    if not place or (points and plugins.package(points[0]) == "clbench"):
        return None
    if not origin.is_installed(place):
        return _checked_out(Path(place))
    # pip notes the commit of what it installs from git (PEP 610).
    noted = points and points[0].dist and points[0].dist.read_text("direct_url.json")
    commit = json.loads(noted or "{}").get("vcs_info", {}).get("commit_id")
    return {"commit": commit, "modified": False} if commit else None


def _checked_out(file: Path) -> Commit | None:
    def git(*arguments: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(file.parent), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=_GIT_SECONDS).stdout

    try:
        commit = git("rev-parse", "HEAD").decode().strip()
        changes = git("status", "--porcelain", "--untracked-files=no")
        return {"commit": commit, "modified": bool(changes) or not git("ls-files", "--", file.name)}
    except (OSError, subprocess.SubprocessError):
        return None
