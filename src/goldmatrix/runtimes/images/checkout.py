"""Checks out and patches a commit. The user's own git fetches it, so no login reaches an image."""

import codecs
import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import write_text
from goldmatrix.portable.secrets import without_logins
from goldmatrix.runtimes.base import last_lines, short_digest
from goldmatrix.runtimes.process import ask, run_logged


@dataclass(frozen=True)
class Checkout:
    url: str
    commit: str
    patches: Sequence[Path]

    @classmethod
    def of(cls, url: str, ref: str, patches: Sequence[Path], cache: Path) -> "Checkout":
        is_commit = re.fullmatch("[0-9a-fA-F]{40}", ref)
        return cls(url, ref.lower() if is_commit else _commit_of(url, ref, cache), patches)

    @property
    def patch_digests(self) -> list[str]:
        return [short_digest(_read_patch(patch)) for patch in self.patches]

    def make(self, folder: Path, log: Path) -> None:
        def git(*arguments: str) -> bool:
            # A local repository may have local submodules, which git refuses by default.
            local = ["-c", "protocol.file.allow=always"] if self.url.startswith(("/", "file:")) else []
            command = ["git", "-C", str(folder), "-c", "core.autocrlf=false", *local, *arguments]
            return run_logged(command, log, GIT_TERMINAL_PROMPT="0").worked

        def require(worked: bool, failure: str) -> None:
            if not worked:
                raise UnavailableError(f"{failure}:{last_lines(log)}")

        folder.mkdir(parents=True)
        cant_get = f"git can't get {self.commit[:12]} from {without_logins(self.url)}"
        require(git("init", "--quiet") and git("remote", "add", "--", "origin", self.url), cant_get)
        if not git("fetch", "--depth=1", "origin", self.commit):  # not every server sends a single commit
            require(git("fetch", "origin", "+refs/*:refs/all/*"), cant_get)
        require(git("checkout", "--quiet", "--detach", self.commit), cant_get)
        submodules = ["submodule", "update", "--init", "--recursive", "--jobs=8"]
        require(git(*submodules, "--depth=1") or git(*submodules), "git can't get the submodules")
        git("remote", "remove", "origin")
        for patch in self.patches:
            (folder / ".git" / "patch").write_bytes(_read_patch(patch))
            require(git("apply", "--verbose", ".git/patch"), f"{patch} doesn't apply to {self.commit[:12]}")


def _commit_of(url: str, ref: str, cache: Path) -> str:
    """Asks the server every time. A tag's commit is also cached, for machines that can't reach the server."""
    if not shutil.which("git"):
        raise UnavailableError(f"git is not on PATH, so '{ref}' can't be looked up. Set ref to a commit")
    cached = cache / "tags" / hashlib.sha256(f"{without_logins(url)} {ref}".encode()).hexdigest()[:32]
    command = ["git", "ls-remote", "--", url, ref, f"{ref}^{{}}"]
    worked, answer = ask(command, 30, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"})
    if not worked:
        with contextlib.suppress(OSError):
            return cached.read_text(encoding="utf-8")
        raise UnavailableError(
            f"git can't look up '{ref}' in {without_logins(url)}: {answer}. Check url, or set ref to a commit"
        )
    commits = {name: commit for commit, name in map(str.split, answer.splitlines())}
    for name in (f"{ref}^{{}}", ref, f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"refs/heads/{ref}"):
        if name in commits:
            if name.startswith("refs/tags/"):
                write_text(cached, commits[name])
            return commits[name]
    raise UnavailableError(
        f"{without_logins(url)} has no tag or branch '{ref}'. Check ref. A commit needs all 40 digits"
    )


def _read_patch(patch: Path) -> bytes:
    """Removes the BOM and CRLF that Windows adds. They would break git apply, and change the image's name."""
    content = patch.read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"\0" in content.partition(b"\n")[0]:  # git would say so too, but only after a long clone
        raise UnavailableError(f"{patch}:1: not UTF-8 text. Save the patch as UTF-8")
    if content.count(b"\n") == content.count(b"\r\n"):
        content = content.replace(b"\r\n", b"\n")
    return content if content.endswith(b"\n") else content + b"\n"
