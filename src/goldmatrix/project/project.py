"""A user's project: its matrix, its suites and its golden folder, found and checked."""

import functools
from collections.abc import Sequence
from pathlib import Path

from goldmatrix.core import yamlfile
from goldmatrix.core.files import cache_folder, shipped, within
from goldmatrix.core.options import ProjectOptions
from goldmatrix.core.results import ACCEPTANCE_SUITE
from goldmatrix.judge import KnownIssue, KnownIssues
from goldmatrix.matrix import Images, Worker
from goldmatrix.project.places import find_history, find_store
from goldmatrix.project.settings import Settings
from goldmatrix.project.suites import NoSuiteError, find_suites
from goldmatrix.runners.local.provisioner import Provisioner
from goldmatrix.runners.local.runner import LocalRunner
from goldmatrix.store import Archive, Locks


class Project(Settings):
    def __init__(self, options: ProjectOptions, *, writing: bool = False) -> None:
        self._options = options
        super().__init__(options, writing=writing)
        issues = self.settings_file("known-issues")
        self.known_issues = self._known_issues(issues) if issues.exists() else {}
        # An update computes its own references: a lock must never name a pack that an upgrade could remove.
        self.shipped_locks = None if writing else Locks(shipped("acceptance"))
        packs = [] if writing else [shipped("acceptance") / "packs"]
        self.archive = Archive(self.golden, find_store(options, self.matrix), cache_folder() / "packs", packs)
        self.history = find_history(options, self.matrix)

    def _known_issues(self, path: Path) -> dict[str, KnownIssue]:
        """The keys say where each entry stands in the file."""
        document, issues = yamlfile.load(path, KnownIssues), dict[str, KnownIssue]()
        for index, issue in enumerate(document.model.issues):
            for gpu in issue.cell.gpu:
                try:
                    self.tables.gpu_key(gpu)
                except ValueError as error:
                    raise document.fault(("issues", index, "cell", "gpu"), str(error)) from None
            place = document.place("issues", index)
            issues[f"{place}, entry {index + 1}" if place in issues else place] = issue
        return issues

    @functools.cached_property
    def local(self) -> LocalRunner:
        worker = self.matrix.settings.worker if self.matrix else Worker()
        return LocalRunner(self.provisioner, worker, self._options.pass_env)

    @functools.cached_property
    def provisioner(self) -> Provisioner:
        if self.matrix is None:
            return Provisioner(self.root, Images(), {}, ())
        settings = self.matrix.settings
        for location, name in settings.paths().items():
            if not within(self.root, name).exists():
                raise self.matrix.document.fault(
                    location, f"{name} doesn't exist. Paths start from {self.root}."
                )
        return Provisioner(self.root, settings.images, settings.sources, settings.worker.requirements)

    def suites(self, chosen: Sequence[str], *, validating: bool = False) -> dict[str, Path]:
        """The files of the suites that --suite chose, or else of the matrix's, by name."""
        if validating and not chosen and "smoke" in (usual := self.suites(())):
            return {ACCEPTANCE_SUITE: self.named_suites()[ACCEPTANCE_SUITE]} | usual
        if chosen or self.matrix is None:
            return find_suites(chosen or ["smoke"], Path.cwd(), self.named_suites())
        try:
            return find_suites(self.matrix.settings.suites, self.root, self.named_suites())
        except NoSuiteError as error:
            raise self.matrix.document.fault(("suites",), str(error)) from None

    def named_suites(self) -> dict[str, Path]:
        """A project's own suite hides the built-in one of that name."""
        folders = (shipped("suites"), self.root / "suites")
        return {p.stem.lower(): p for f in folders for p in sorted(f.glob("*.py")) if p.name[0] not in "._"}
