"""Prints the cells that ``plan`` found."""

import json
from collections.abc import Sequence

from goldmatrix.core.cell import Cell
from goldmatrix.core.console import show, show_table
from goldmatrix.core.sentences import counted

_COLUMNS = ["id", "torch", "build", "cuda", "cudnn", "nccl", "precision"]


def show_plan(cells: Sequence[Cell], dropped: Sequence[tuple[Cell, str]], *, as_json: bool) -> None:
    if as_json:
        kept = [{"id": cell.id, **cell.axes()} for cell in cells]
        others = [{"id": cell.id, **cell.axes(), "reason": reason} for cell, reason in dropped]
        print(json.dumps({"cells": kept, "dropped": others}, indent=1))
        return
    show_table([_COLUMNS, *([getattr(cell, column) or "-" for column in _COLUMNS] for cell in cells)])
    if dropped:
        show("\nDropped:\n" + "\n".join(f"  {cell.id}: {reason}" for cell, reason in dropped))
    show(f"\n{counted(len(cells), 'cell')}, {len(dropped):,} dropped")
