"""``audit`` puts this folder on PYTHONPATH, so every Python of the program runs this file as it starts.

It imports nothing of goldmatrix until the process has imported torch.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
_AWAITED = ("torch", "torch._dynamo.eval_frame", "torch._dynamo.output_graph")


class _Finder:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name == "goldmatrix":  # this very one, and none of the packages beside it
            return importlib.machinery.PathFinder.find_spec(name, [_FOLDER.rsplit(os.sep, 4)[0]])
        if name not in _AWAITED or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_tell(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    importlib.import_module("goldmatrix.worker.audit").after_import(module)

            spec.loader.exec_module = execute_and_tell
        return spec


def _run_the_hidden_one() -> None:
    """The stack may have a sitecustomize of its own."""
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


if os.environ.get("GOLDMATRIX_AUDIT"):
    sys.meta_path.insert(0, _Finder())
    with contextlib.suppress(OSError):  # this open file tells the controller that the audit got in
        os.open(f"{os.environ['GOLDMATRIX_AUDIT']}/job.json", os.O_RDONLY)
_run_the_hidden_one()
