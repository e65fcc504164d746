"""Finds suite files, and checks what can be checked before a stack is installed."""

import ast
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from goldmatrix.core.errors import UsageError, suggest


class NoSuiteError(UsageError):
    pass


def find_suites(given: Sequence[str], start: Path, named: Mapping[str, Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    texts = [part for item in given for part in ([item] if (start / item).is_file() else item.split(","))]
    for text in (name for one in texts for name in (named if _means_all(one, named) else [one])):
        path = named.get(text.strip().lower(), start / Path(text.strip()).expanduser())
        if not path.is_file():
            raise NoSuiteError(f"'{text}' is neither a suite nor a file. {suggest(Path(text).stem, named)}")
        if not re.fullmatch(r"\w[\w.+ -]*", path.stem):
            raise UsageError(f"{path}: a suite's name may hold letters, digits and '_.+ -'. Rename the file.")
        if found.setdefault(path.stem, path.resolve()) != path.resolve():
            raise UsageError(f"{found[path.stem]} and {path} would share their goldens. Rename one.")

    # One process loads them all, so a suite could be judged on another one's helper.
    folders = dict.fromkeys(path.parent for path in found.values())
    for name in sorted({name for path in found.values() for name in _imports(path)}):
        helpers = [p for f in folders for p in (f / f"{name}.py", f / name / "__init__.py") if p.is_file()]
        if len(helpers) > 1:
            raise UsageError(f"both {helpers[0]} and {helpers[1]} are 'import {name}'. Rename one.")
    return found


def _means_all(text: str, named: Mapping[str, Path]) -> bool:
    return text.strip().lower() == "all" and "all" not in named


def _imports(path: Path) -> set[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise UsageError(f"{path}:{line}: not valid Python, or not saved as UTF-8: {cause}.") from None
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {module.partition(".")[0] for module in modules}
