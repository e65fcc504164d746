"""Prints what ``doctor`` found."""

from goldmatrix.core.console import show
from goldmatrix.core.sentences import counted
from goldmatrix.diagnose.doctor import Diagnosis


def show_diagnosis(found: Diagnosis) -> None:
    show("\n".join(f"{name:<11} {fact}" for name, fact in found.facts.items()))
    groups = [("Can't run", f": {why}", c) if why else ("Can run", "", c) for why, c in found.cells.items()]
    groups[1:1] = [("Can submit", f" to {runner}", cells) for runner, cells in found.submitted.items()]
    for verb, rest, cells in groups:
        show(f"\n{verb} {counted(len(cells), 'cell')}{rest}", "bold")
        show("\n".join(f"  {cell}" for cell in cells[:12]) + ("\n  ..." if len(cells) > 12 else ""))
