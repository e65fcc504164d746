"""The digest of a case's source: its body, and the definitions in its file that it uses.

Comments, blank lines, line endings, its decorators and other cases don't count. Imported code doesn't
either: a change there is what a case is meant to catch.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import io
import tokenize
from typing import Any, Callable, Iterator


@functools.lru_cache(maxsize=None)  # variants share their functions: this saves the ops suite seconds
def source_digest(functions: tuple[Callable[..., Any], ...]) -> str:
    texts = []
    for function in dict.fromkeys(functions):
        code = getattr(inspect.unwrap(function), "__code__", None)
        try:
            texts.append(_file(code.co_filename).text_used_from(code.co_firstlineno) if code else "")
        except OSError:  # made by exec, so there is no text to follow
            texts.append("")
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


class _File:
    def __init__(self, text: str) -> None:
        self._lines = text.split("\n")
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                row, column = token.start
                self._lines[row - 1] = self._lines[row - 1][:column]
        self._statements = ast.parse(text).body
        self._binders: dict[str, list[ast.stmt]] = {}
        for statement in self._statements:
            for name in _names_bound(statement):
                self._binders.setdefault(name, []).append(statement)

    def text_used_from(self, line: int) -> str:
        """The top-level statement at this line, and all those that it refers to, directly or not."""
        root = next((s for s in self._statements if line <= (s.end_lineno or s.lineno)), None)
        if root is None:
            return ""
        reached = [root]
        for statement in reached:
            # Decorators are skipped, so that adding a variant doesn't make the others stale.
            own_body = statement is root and isinstance(root, ast.FunctionDef) and line <= root.lineno
            skipped = getattr(statement, "decorator_list", []) if own_body else []
            for child in ast.iter_child_nodes(statement):
                names = (n.id for n in ast.walk(child) if isinstance(n, ast.Name) and child not in skipped)
                for name in names:
                    reached.extend(s for s in self._binders.get(name, []) if s not in reached)
        return "\n".join(sorted(self._text(statement) for statement in reached))

    def _text(self, statement: ast.stmt) -> str:
        lines = (line.rstrip() for line in self._lines[statement.lineno - 1 : statement.end_lineno])
        return "\n".join(filter(None, lines))


def _names_bound(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        if not any(map(_is_case_decorator, statement.decorator_list)):
            yield statement.name
        return
    for node in ast.walk(statement):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def _is_case_decorator(node: ast.expr) -> bool:
    target = node.func if isinstance(node, ast.Call) else node
    return getattr(target, "id", getattr(target, "attr", "")) == "case"


@functools.lru_cache(maxsize=None)
def _file(path: str) -> _File:
    with tokenize.open(path) as file:
        return _File(file.read())
