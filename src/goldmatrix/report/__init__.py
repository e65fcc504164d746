"""Sentences, tables and files made from results."""

from goldmatrix.report import wording
from goldmatrix.report.changes import Action, Change, show_changes
from goldmatrix.report.junit import write_junit
from goldmatrix.report.progress import Progress
from goldmatrix.report.terminal import show, show_results, show_table, show_unrun

__all__ = [
    "Action",
    "Change",
    "Progress",
    "show",
    "show_changes",
    "show_results",
    "show_table",
    "show_unrun",
    "wording",
    "write_junit",
]
