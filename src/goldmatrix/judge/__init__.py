"""Evidence in, a verdict out. Nothing here reads or writes a file."""

from goldmatrix.judge.cell_issues import CellIssues
from goldmatrix.judge.envelopes import envelope_among, growth, is_complete
from goldmatrix.judge.evidence import Ending, Evidence, Expected, ExpectedGolden, Look, Setting
from goldmatrix.judge.known import KnownIssue, KnownIssues
from goldmatrix.judge.outputs import Judge
from goldmatrix.judge.policy import Override, Policy
from goldmatrix.judge.verdicts import envelope_of, second_look_reach, verdict, verdict_of_odd_node

__all__ = [
    "CellIssues",
    "Ending",
    "Evidence",
    "Expected",
    "ExpectedGolden",
    "Judge",
    "KnownIssue",
    "KnownIssues",
    "Look",
    "Override",
    "Policy",
    "Setting",
    "envelope_among",
    "envelope_of",
    "growth",
    "is_complete",
    "second_look_reach",
    "verdict",
    "verdict_of_odd_node",
]
