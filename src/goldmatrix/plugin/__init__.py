"""The pytest plugin. pytest loads it in every project that has goldmatrix, so it imports next to nothing."""

import re
from collections.abc import Generator
from pathlib import Path

import pytest

from goldmatrix.core.cell import PRECISIONS
from goldmatrix.plugin.fixture import Golden
from goldmatrix.plugin.session import CHECKS, SESSION, GoldenSession
from goldmatrix.plugin.suite_file import SuiteFile

__all__ = ["Golden"]

_DECLARES_CASES = re.compile(rb"from\s+goldmatrix\s+import\s+(\([^)]*|.*)\bcase\b|goldmatrix\.case\b")


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("goldmatrix").addoption
    option("--update-golden", action="store_true", help="Record the goldens of the tests that pass.")
    option("--golden-reason", metavar="TEXT", default="", help="Why a golden is being replaced.")
    option("--golden-dir", metavar="DIR", help="The folder of the locks. Default: golden/.")
    option("--golden-store", metavar="URL_OR_DIR", help="The store. Default: as for goldmatrix run.")
    option("--golden-new-reference", action="store_true", help="Recompute the references of @case functions.")
    option("--golden-precision", choices=PRECISIONS, default="default", help="The mode of @case functions.")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[SESSION] = GoldenSession(config)
    config.pluginmanager.register(config.stash[SESSION])


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> Golden:
    """golden.check_call(function, *args) judges a call's outputs, and golden.check(tensors) any tensors."""
    return Golden(request.node)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Collects a suite that is named on the command line, unless its name makes it an ordinary test file."""
    is_test = any(map(module_path.match, parent.config.getini("python_files")))
    if is_test or not _DECLARES_CASES.search(module_path.read_bytes()):
        return None
    return SuiteFile.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Attaches a test's checks to its report, which is all that an xdist worker sends to the main process."""
    report = yield
    if checks := item.stash.get(CHECKS, None):
        vars(report)["goldmatrix"] = checks
        del item.stash[CHECKS]
    return report
