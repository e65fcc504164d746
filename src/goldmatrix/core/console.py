"""Prints text and tables. If the terminal goes away, a run goes on and keeps its exit code."""

import os
from collections.abc import Sequence

import rich.console
from rich.text import Text

from goldmatrix.core.sentences import printable

COLOURS = {"passed": "green", "failed": "bold red", "not run": "bold yellow", "incomplete": "bold yellow"}


class Console(rich.console.Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def show(text: str = "", style: str = "", *, stderr: bool = False) -> None:
    """Print text as it is: never as markup, and never wrapped, so that commands can be copied."""
    Console(stderr=stderr).print(Text(printable(text), style), soft_wrap=True)


def show_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading. Columns are never cut, however narrow a CI log claims to be."""
    rows = [[printable(item) for item in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for number, row in enumerate(rows):
        line = Text("  ", "" if number else "bold").join(
            Text(item.ljust(width), COLOURS.get(item, "")) for item, width in zip(row, widths, strict=True)
        )
        line.rstrip()
        lines.append(line)
    Console().print(Text("\n").join(lines), soft_wrap=True)
