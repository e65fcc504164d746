"""A pytest session's checks: counted, and with --update-golden, recorded by its main process at the end."""

import functools
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from goldmatrix.files import MATRIX_FILES, short_path

if TYPE_CHECKING:
    from goldmatrix.plugin.bench import Bench
    from goldmatrix.workflow.request import Request

LEDGER = pytest.StashKey["Ledger"]()
# Of one test: each check's verdict or action, and in an update, its cell as JSON.
CHECKS = pytest.StashKey[list[tuple[str, str]]]()


def in_our_options(advice: str) -> str:
    return re.sub(r"--(reason|new-reference)\b", r"--golden-\1", advice)


class Ledger:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self.is_updating = config, bool(config.getoption("update_golden"))
        self._from_main: dict[str, str] = getattr(config, "workerinput", {})
        self._counts, self._lines = Counter[str](), list[str]()
        self._cells: dict[str, list[str]] = {}  # by test
        self._spoilt: set[str] = set()
        self._proves: dict[str, bool] = {}  # by file

    @functools.cached_property
    def root(self) -> Path:
        """Without a configuration file, pytest's own root depends on where it was started."""
        start = self._config.rootpath
        marks = (*MATRIX_FILES, "golden", ".git")
        found = (f for f in (start, *start.parents) if any((f / mark).exists() for mark in marks))
        return start if self._config.inipath else next(found, start)

    @functools.cached_property
    def folder(self) -> Path:
        """For tensors. The workers of an update share that of the main process."""
        if shared := self._from_main.get("goldmatrix_folder"):
            return Path(shared)
        folder = Path(tempfile.mkdtemp(prefix="goldmatrix-"))
        self._config.add_cleanup(functools.partial(shutil.rmtree, folder, ignore_errors=True))
        return folder

    @functools.cached_property
    def request(self) -> "Request":
        from goldmatrix.workflow.request import Request

        # Whole paths, since a test may change the folder.
        here, store = self._config.invocation_params.dir, self._config.getoption("golden_store")
        golden = self._config.getoption("golden_dir")
        return Request(
            matrix=next((p for name in MATRIX_FILES if (p := self.root / name).exists()), None),
            golden=here / golden if golden else self.root / "golden",
            store=store if not store or "://" in store else str(here / Path(store).expanduser()),
            precision=[self._config.getoption("golden_precision")],
            new_reference=self._config.getoption("golden_new_reference"),
            reason=self._config.getoption("golden_reason"),
        )

    @functools.cached_property
    def bench(self) -> "Bench":
        from goldmatrix.plugin.bench import Bench

        return Bench(self.request, self.folder, self.is_updating, bool(self._config.getoption("golden_dir")))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self.is_updating:
            node.workerinput["goldmatrix_folder"] = str(self.folder)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        checks = vars(report).get("goldmatrix", ())
        # A known issue counts as skipped, and its reference is still worth recording.
        if not report.passed and not (report.skipped and [word for word, _ in checks] == ["known"]):
            self._spoilt.add(report.nodeid)
        for word, cell in checks:
            self._counts[word] += 1
            file = report.nodeid.partition("::")[0]
            self._proves[file] = self._proves.get(file, False) or word not in ("skipped", "inconclusive")
            self._cells.setdefault(report.nodeid, []).extend([cell] * bool(cell))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        idle = [file for file, proves in self._proves.items() if not proves]
        if idle and exitstatus == pytest.ExitCode.OK and not self._from_main:
            self._lines.append(f"Every case of {idle[0]} was skipped or inconclusive, which proves nothing.")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._from_main or not (self.is_updating and self._counts):
            return
        cells = [cell for test, own in self._cells.items() if test not in self._spoilt for cell in own]
        if exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            self._counts, self._lines = Counter(), ["The session was cut short, so no golden was changed."]
        elif not self._record(cells):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _record(self, cells: list[str]) -> bool:
        from goldmatrix.errors import GoldmatrixError
        from goldmatrix.results import CellResult, Results
        from goldmatrix.workflow.project import Project
        from goldmatrix.workflow.update import record

        unrecorded, self._counts = self._counts.total() - len(cells), Counter()
        results = Results(cells=list(map(CellResult.model_validate_json, cells)))
        try:
            done = record(Project(self.request, writing=True), self.request, results, self.folder)
        except (GoldmatrixError, OSError) as error:
            self._lines.append(f"Recording failed: {error}")
            return False
        self._counts.update(change.action for change in done.changes)
        self._counts += Counter({"not recorded, since their tests didn't pass": unrecorded})
        refused = [
            f"Refused {c.case}: {in_our_options(c.reason)}" for c in done.changes if c.action == "refused"
        ]
        self._lines += refused + [f"Review and commit {short_path(path)}" for path in done.locks]
        return not refused

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = ", ".join(f"{count:,} {word}" for word, count in self._counts.items())
        for line in [counts] * bool(counts) + self._lines:
            terminalreporter.write_line(f"goldmatrix: {line}")
