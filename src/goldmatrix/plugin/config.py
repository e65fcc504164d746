"""The plugin's options and folders, in one pytest process."""

import functools
import re
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from goldmatrix.core.files import MATRIX_FILES

if TYPE_CHECKING:
    from goldmatrix.goldens.options import UpdateOptions


def in_pytest_options(advice: str) -> str:
    return re.sub(r"--(reason|new-reference)\b", r"--golden-\1", advice)


class PluginConfig:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self.is_updating = config, bool(config.getoption("update_golden"))
        self.names_golden_folder = bool(config.getoption("golden_dir"))
        self.from_main: dict[str, str] = getattr(config, "workerinput", {})  # only set in an xdist worker

    @functools.cached_property
    def root(self) -> Path:
        """The project's root. Without a configuration file, pytest's rootdir depends on where it started."""
        start = self._config.rootpath
        marks = (*MATRIX_FILES, "golden", ".git")
        found = (f for f in (start, *start.parents) if any((f / mark).exists() for mark in marks))
        return start if self._config.inipath else next(found, start)

    @functools.cached_property
    def folder(self) -> Path:
        """A temporary folder for tensors. In an update, xdist's workers share that of the main process."""
        if shared := self.from_main.get("goldmatrix_folder"):
            return Path(shared)
        folder = Path(tempfile.mkdtemp(prefix="goldmatrix-"))
        self._config.add_cleanup(functools.partial(shutil.rmtree, folder, ignore_errors=True))
        return folder

    @functools.cached_property
    def options(self) -> "UpdateOptions":
        from goldmatrix.goldens.options import UpdateOptions

        # The paths are absolute, since a test may change the working directory.
        here, store = self._config.invocation_params.dir, self._config.getoption("golden_store")
        golden = self._config.getoption("golden_dir")
        return UpdateOptions(
            matrix=next((p for name in MATRIX_FILES if (p := self.root / name).exists()), None),
            golden=here / golden if golden else self.root / "golden",
            store=store if not store or "://" in store else str(here / Path(store).expanduser()),
            precision=[self._config.getoption("golden_precision")],
            new_reference=self._config.getoption("golden_new_reference"),
            reason=self._config.getoption("golden_reason"),
        )
