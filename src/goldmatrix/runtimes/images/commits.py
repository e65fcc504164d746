"""Lists the commits between two revisions of a source build's repository."""

import functools
import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.portable.secrets import without_logins
from goldmatrix.runtimes.process import Ran, ask


class Commit(NamedTuple):
    id: str
    subject: str
    version: str  # from its version.txt; empty if it has none


def commits_between(url: str, first: str, last: str, cache: Path) -> list[Commit]:
    """Oldest first, along the first parents of ``last``.

    If ``first`` is not among those, as a release's tag is not, they start where its branch forked.
    """
    git = functools.partial(_git, Path(url), {}) if Path(url).is_dir() else _fetched(url, cache)
    ends = []
    for name in (first, last):
        worked, answer = git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        if not worked:
            raise UsageError(f"--commit: '{name}' is no tag, branch or commit of {without_logins(url)}.")
        ends.append(answer.strip())
    log = ("log", "--first-parent", "--no-show-signature", "--format=%H %s")
    later = git(*log, "--reverse", "..".join(ends)).output.split("\n")[:-1]
    worked, start = git(*log, "-1", f"{later[0].split()[0]}^") if later else (False, "")
    if not worked:
        raise UsageError(f"--commit: {last} doesn't come after {first}. Give the older one first.")
    pairs = [line.rstrip("\n").partition(" ")[::2] for line in (start, *later)]

    @functools.cache
    def version_at(number: int) -> str:
        worked, text = git("show", f"{pairs[number][0]}:version.txt")
        return text.strip() if worked else ""

    def versions(low: int, high: int) -> list[str]:
        """Each look is a download, and the version changes seldom, so it looks only around a change."""
        if version_at(low) == version_at(high):
            return [version_at(low)] * (high - low + 1)
        middle = (low + high) // 2
        return versions(low, middle) + versions(middle + 1, high)

    return [Commit(*pair, version) for pair, version in zip(pairs, versions(0, len(later)), strict=True)]


def _fetched(url: str, cache: Path) -> Callable[..., Ran]:
    """Fetches the commits without their files. Returns git for that copy."""
    folder = cache / "commits" / hashlib.sha256(without_logins(url).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    # Git would keep a URL that is an argument, with its login, in the folder's config.
    number = int(os.environ.get("GIT_CONFIG_COUNT", 0))
    remote = {f"GIT_CONFIG_KEY_{number}": "remote.origin.url", f"GIT_CONFIG_VALUE_{number}": url}
    git = functools.partial(_git, folder, remote | {"GIT_CONFIG_COUNT": str(number + 1)})
    git("init", "--bare", "--quiet")
    refs = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
    worked, answer = git("fetch", "--quiet", "--no-write-fetch-head", "--filter=tree:0", "origin", *refs)
    if not worked:
        raise UnavailableError(f"git can't list the commits of {without_logins(url)}: {answer}")
    return git


def _git(folder: Path, variables: Mapping[str, str], *arguments: str) -> Ran:
    return ask(
        ["git", "-C", str(folder), *arguments], env={**os.environ, "GIT_TERMINAL_PROMPT": "0", **variables}
    )
