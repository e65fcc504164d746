"""Finds a project's matrix, its golden folder and its tolerances, which is all that comparing files needs."""

import os
from pathlib import Path

from goldmatrix.core import yamlfile
from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import shipped
from goldmatrix.core.options import ProjectOptions
from goldmatrix.judge import Policy
from goldmatrix.matrix import Tables, find_matrix
from goldmatrix.store import SETTINGS, require_whole


class Settings:
    def __init__(self, options: ProjectOptions, *, writing: bool = False) -> None:
        self.matrix = find_matrix(options.matrix)
        self.root = self.matrix.root if self.matrix else Path.cwd()
        self.tables = self.matrix.tables if self.matrix else Tables()
        self.golden = options.golden or Path(os.path.relpath(self.root / "golden"))
        uses_shipped = not (writing or options.golden or self.matrix or self.golden.exists())
        if uses_shipped:
            self.golden = shipped("golden")
        if self.golden.exists() and not self.golden.is_dir():
            raise UsageError(
                f"{self.golden} is a file, but --golden takes the folder of the locks. "
                "Unpack a bundle with tar, or 'goldmatrix golden import'."
            )
        if options.golden and not writing:
            _require_golden_folder(options.golden)
        require_whole(self.golden, self.golden)  # without a lock, its cases would pass as new

        default_policy = yamlfile.load(shipped("golden") / "tolerances.yaml", Policy).model
        self.policy = yamlfile.load(self.settings_file("tolerances"), Policy).model.over(default_policy)

    def settings_file(self, stem: str) -> Path:
        own = (path for suffix in ("yaml", "yml") if (path := self.golden / f"{stem}.{suffix}").exists())
        return next(own, shipped("golden") / f"{stem}.yaml")


def _require_golden_folder(folder: Path) -> None:
    """With a mistyped folder, every case would pass as new."""
    if not folder.exists():
        raise UsageError(f"--golden: {folder} doesn't exist. To start with no goldens, make it, empty.")
    contents = ("*/*.lock", "packs", *(f"{stem}.y*ml" for stem in SETTINGS))
    if any(folder.glob("[!.]*")) and not any(any(folder.glob(pattern)) for pattern in contents):
        raise UsageError(f"--golden: {folder} holds other files, and no lock such as reference/smoke.lock.")
