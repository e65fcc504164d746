"""The operator table, and the sweep that the built-in suites make over it."""

from _sweep.plan import large_rows, rows
from _sweep.run import by_formula, by_torch
from _sweep.tables import OPERATORS

__all__ = ["OPERATORS", "by_formula", "by_torch", "large_rows", "rows"]
