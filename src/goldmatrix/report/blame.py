"""The sentence that names the axis behind a failure."""

from goldmatrix.core.cell import DEFAULT_THREADS
from goldmatrix.core.results import Blame
from goldmatrix.core.sentences import title

_DEFAULTS = {("build", "pip"), ("build", "installed"), ("threads", str(DEFAULT_THREADS))}


def blame_sentence(blame: Blame) -> str:
    parts = [
        f"{title(axis)} {' or '.join(value or 'unset' for value in values)}".removeprefix("hardware ")
        for axis, values in blame.axes.items()
    ]
    if blame.relation == "one":
        return f"Fails only {'on' if 'hardware' in blame.axes else 'with'} {parts[0]}:"
    if blame.relation == "together":
        return f"Fails only with {' and '.join(parts)} together:"
    undecided = f"The matrix can't tell {' from '.join(parts)}"
    text = undecided if parts else "No one axis separates the cells that fail"
    cell = ", ".join(
        f"{axis}: {value}" for axis, value in blame.next_cell.items() if (axis, value) not in _DEFAULTS
    )
    return f"{text}. The cell {{{cell}}} would tell more:" if cell else f"{text}:"
