"""Sentences, tables and files made from results."""

from goldmatrix.report import wording
from goldmatrix.report.changes import Action, Change, show_changes
from goldmatrix.report.comparison import CellPair, Pair, show_pairs, show_run_pairs
from goldmatrix.report.explanation import Explanation, show_explanation
from goldmatrix.report.junit import write_junit
from goldmatrix.report.progress import Progress
from goldmatrix.report.terminal import show, show_results, show_table, show_unrun

__all__ = [
    "Action",
    "CellPair",
    "Change",
    "Explanation",
    "Pair",
    "Progress",
    "show",
    "show_changes",
    "show_explanation",
    "show_pairs",
    "show_results",
    "show_run_pairs",
    "show_table",
    "show_unrun",
    "wording",
    "write_junit",
]
