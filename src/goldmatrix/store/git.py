"""Reads a project's commit and its locks from git. A lock "pins" the packs that its lines name."""

import contextlib
import datetime
import functools
import hashlib
import os
import re
import socket
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.portable.secrets import without_logins


def _packs_in(lock: bytes, name: str) -> set[str]:
    """Finds every SHA-256, so that a lock with a merge conflict or a newer format still keeps its packs."""
    # A lock that can't be read must not count as empty, or gc would delete its packs.
    if lock.startswith(b"version https://git-lfs"):
        raise UsageError(f"{name} is kept in Git LFS, so gc can't read it. Commit locks as text.")
    if b"\0" in lock and b"goldmatrix_lock" in lock.replace(b"\0", b""):
        raise UsageError(f"{name}:1: not UTF-8 text, so gc can't read it. Commit locks as UTF-8.")
    return {pack.decode() for pack in re.findall(rb"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])", lock)}


def mark_for(golden: Path) -> str:
    """The mark for this project's packs: the repository's first commit, if any, and an id of this clone."""
    commit = ""
    with contextlib.suppress(UsageError, UnavailableError):
        commit = GitHistory(golden).first_commit()
    return f"{commit}:{_clone_id(golden)}"


def _clone_id(golden: Path) -> str:
    return hashlib.sha256(os.fsencode(f"{socket.gethostname()} {golden.resolve()}")).hexdigest()[:16]


def commit_of(folder: Path) -> str:
    """The commit that is checked out, if any. Uncommitted edits below ``folder`` add "+" and their digest."""
    try:
        commit = _git(folder, "rev-parse", "--verify", "HEAD").decode().strip()
        edits = _git(folder, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD", "--", ".")
    except UnavailableError:
        return os.environ.get("CI_COMMIT_SHA", "")  # a GitLab job's image may lack git
    return f"{commit}+{hashlib.sha256(edits).hexdigest()[:6]}" if edits else commit


class GitHistory:
    def __init__(self, golden: Path) -> None:
        folder = golden.resolve()
        self._top = next(parent for parent in (folder, *folder.parents) if parent.is_dir())
        try:
            self._top = Path(self._lines("rev-parse", "--show-toplevel")[0])
        except UnavailableError as error:
            raise UsageError(f"{golden} must be in a git repository, but {error}.") from None
        self._golden = folder.relative_to(self._top.resolve())

    def first_commit(self) -> str:
        """In a shallow clone, this is the oldest commit that was fetched."""
        return self._lines("rev-list", "--first-parent", "--max-parents=0", "HEAD")[0]

    def is_from_this_clone(self, mark: str) -> bool:
        return mark.partition(":")[2] == _clone_id(self._top / self._golden)

    def is_from_this_repository(self, mark: str) -> bool:
        return self.is_from_this_clone(mark) or mark.partition(":")[0] in self._commits

    @functools.cached_property
    def _commits(self) -> set[str]:
        return set(self._lines("rev-list", "--all", "--reflog"))

    def once_pinned_packs(self) -> set[str]:
        changes = self._git(
            *("log", "--all", "--reflog", "--full-history", "--root", "-m", "--format=", "--unified=0"),
            *("--text", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--", "*.lock"),
        )
        return {name.decode() for name in re.findall(rb'"pack": ?"([0-9a-f]{64})"', changes)}

    def merge_base(self, first: str, second: str) -> str:
        return self._lines("merge-base", self._commit(first), self._commit(second))[0]

    def copy_locks(self, revision: str, folder: Path) -> None:
        for blob, path in self._locks_of(self._commit(revision)):
            if path.parent.parent == self._golden and path.parent.name != "..":
                (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
                (folder / path.parent.name / path.name).write_bytes(self._git("cat-file", "blob", blob))

    def pinned_packs(self, since: datetime.datetime) -> set[str]:
        """The packs that any lock pins in a work tree, a branch or a tag, or has pinned after ``since``."""
        if self._lines("rev-parse", "--is-shallow-repository") == ["true"]:
            raise UsageError(
                "this clone is shallow, so gc may miss locks. Run 'git fetch --unshallow' first."
            )
        tips = {*self._lines("rev-list", "--no-walk", "--all"), *self._remote_tips()}
        blobs = {blob: f"{tip:.12}:{path}" for tip in tips for blob, path in self._locks_of(tip)}
        changes = self._git(
            *("log", "--stdin", "--full-history", "-m", "--raw", "--no-abbrev", "--no-renames", "--format="),
            *(f"--since={since.isoformat(timespec='seconds')}", "--", "*.lock"),
            given=tips,
        )
        for *pair, path in re.findall(r"(?m)^:\d+ \d+ (\w+) (\w+) \w+\t(.*)", os.fsdecode(changes)):
            for blob in pair:
                if blob.strip("0"):  # zeros mean that the file was added or deleted
                    blobs.setdefault(blob, f"an earlier {path}")
        pinned: set[str] = set()
        for path in self._work_tree_locks():
            pinned |= _packs_in(path.read_bytes(), str(path))
        for blob, name in blobs.items():
            pinned |= _packs_in(self._git("cat-file", "blob", blob), name)
        return pinned

    def _remote_tips(self) -> Iterator[str]:
        """Asks each remote for its branches and tags, since a clone may be partial or out of date."""
        for remote in self._lines("remote"):
            listing = self._lines("ls-remote", "--heads", "--tags", remote)
            refs = {ref: name for name, ref in (line.split("\t") for line in listing)}
            kinds = self._lines("cat-file", "--batch-check=%(objecttype)", given=refs.values())
            for (ref, name), kind in zip(refs.items(), kinds, strict=True):
                if kind.endswith("missing"):
                    raise UsageError(
                        f"this clone lacks {ref} of {remote}, whose locks may need packs. First run: "
                        f"git fetch --tags {remote} '+refs/heads/*:refs/remotes/{remote}/*'"
                    )
                if kind == "commit":
                    yield name

    def _work_tree_locks(self) -> Iterator[Path]:
        for line in self._lines("worktree", "list", "--porcelain"):
            if line.startswith("worktree ") and (tree := Path(line.removeprefix("worktree "))).is_dir():
                yield from (path for path in tree.rglob("*.lock") if path.is_file())

    def _commit(self, revision: str) -> str:
        try:
            return self._lines("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")[0]
        except UnavailableError:
            raise UsageError(f"'{revision}' is no branch, tag or commit of {self._top}.") from None

    def _locks_of(self, commit: str) -> Iterator[tuple[str, Path]]:
        listing = self._git("ls-tree", "-r", "-z", commit)
        for blob, path in re.findall(rb" blob (\w+)\t([^\0]*\.lock)\0", listing):
            yield blob.decode(), Path(os.fsdecode(path))

    def _lines(self, *arguments: str, given: Iterable[str] = ()) -> list[str]:
        return os.fsdecode(self._git(*arguments, given=given)).splitlines()

    def _git(self, *arguments: str, given: Iterable[str] = ()) -> bytes:
        return _git(self._top, *arguments, given=given)


def _git(folder: Path, *arguments: str, given: Iterable[str] = ()) -> bytes:
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            input="".join(f"{line}\n" for line in given).encode(),
            capture_output=True,
            env=os.environ | {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"},
        )
    except OSError as error:
        raise UnavailableError(f"git can't start: {error.strerror}") from None
    if done.returncode:
        complaint = without_logins(" ".join(done.stderr.decode(errors="replace").split()))
        raise UnavailableError(f"git {arguments[0]} failed: {complaint[:400]}")
    return done.stdout
