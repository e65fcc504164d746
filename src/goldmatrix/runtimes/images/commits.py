"""Lists the commits between two revisions of a source build's repository."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.portable.secrets import without_logins
from goldmatrix.runtimes.process import Ran, ask


class Commit(NamedTuple):
    id: str
    subject: str


def commits_between(url: str, first: str, last: str, cache: Path) -> list[Commit]:
    """Oldest first, along the first parents of ``last``.

    If ``first`` is not among those, as a release's tag is not, they start where its branch forked.
    """
    folder = Path(url) if Path(url).is_dir() else _fetched(url, cache)
    ends = []
    for name in (first, last):
        worked, answer = _git(folder, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        if not worked:
            raise UsageError(f"--commit: '{name}' is no tag, branch or commit of {without_logins(url)}.")
        ends.append(answer.strip())
    log = ("log", "--first-parent", "--no-show-signature", "--format=%H %s")
    later = _git(folder, *log, "--reverse", "..".join(ends)).output.split("\n")[:-1]
    worked, start = _git(folder, *log, "-1", f"{later[0].split()[0]}^") if later else (False, "")
    if not worked:
        raise UsageError(f"--commit: {last} doesn't come after {first}. Give the older one first.")
    return [Commit(*line.rstrip("\n").partition(" ")[::2]) for line in (start, *later)]


def _fetched(url: str, cache: Path) -> Path:
    """Only the commits, without their files."""
    folder = cache / "commits" / hashlib.sha256(without_logins(url).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    _git(folder, "init", "--bare", "--quiet")
    # Git would keep a URL that is an argument, with its login, in the folder's config.
    remote = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "remote.origin.url", "GIT_CONFIG_VALUE_0": url}
    fetch = ("fetch", "--quiet", "--no-write-fetch-head", "--filter=tree:0", "origin")
    worked, answer = _git(folder, *fetch, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", **remote)
    if not worked:
        raise UnavailableError(f"git can't list the commits of {without_logins(url)}: {answer}")
    return folder


def _git(folder: Path, *arguments: str, **variables: str) -> Ran:
    return ask(
        ["git", "-C", str(folder), *arguments], env=os.environ | {"GIT_TERMINAL_PROMPT": "0"} | variables
    )
