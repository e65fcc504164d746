"""Sentences, tables and files made from results."""

from goldmatrix.report import wording
from goldmatrix.report.changes import Action, Change, show_changes
from goldmatrix.report.comparison import CellPair, Pair, show_pairs, show_run_pairs
from goldmatrix.report.explanation import Explanation, show_explanation
from goldmatrix.report.images import ImageState, show_images
from goldmatrix.report.junit import write_junit
from goldmatrix.report.progress import CellProgress, Progress
from goldmatrix.report.terminal import show, show_results, show_table, show_unrun, tally

__all__ = [
    "Action",
    "CellPair",
    "CellProgress",
    "Change",
    "Explanation",
    "ImageState",
    "Pair",
    "Progress",
    "show",
    "show_changes",
    "show_explanation",
    "show_images",
    "show_pairs",
    "show_results",
    "show_run_pairs",
    "show_table",
    "show_unrun",
    "tally",
    "wording",
    "write_junit",
]
