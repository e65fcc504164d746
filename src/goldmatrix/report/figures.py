"""Sentences for what cases measured without being judged on it."""

from collections.abc import Iterator

from goldmatrix.core.results import ACCEPTANCE_SUITE, Results
from goldmatrix.core.sentences import some


def largest_figures(results: Results) -> list[list[str]]:
    """A row for each function and dtype: its largest figure in any variant and any cell, unless that is 0."""
    largest: dict[str, tuple[float, list[str]]] = {}
    for cell in results.cells:
        for case in (case for case in cell.cases if case.suite != ACCEPTANCE_SUITE):
            stem = case.id.partition(",")[0].rstrip("]")
            for name, value in case.figures.items():
                if not isinstance(value, str) and abs(value) > largest.get(stem, (0.0, []))[0]:
                    largest[stem] = abs(value), [case.id, name, f"{value:.2g}", cell.title]
    return [row for _, row in largest.values()]


def shared_texts(results: Results) -> Iterator[str]:
    """Which cells gave the same text, such as the digest of a random stream."""
    cells_by_text: dict[tuple[str, str], dict[str, list[str]]] = {}
    for cell in results.cells:
        for case in cell.cases:
            for name, value in case.figures.items():
                if isinstance(value, str):
                    cells_by_text.setdefault((case.id, name), {}).setdefault(value, []).append(cell.title)
    for (_, name), groups in cells_by_text.items():
        yield f"{name}: " + "; ".join(f"{text} in {some(cells, 8)}" for text, cells in groups.items())
