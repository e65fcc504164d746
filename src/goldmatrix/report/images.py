"""Prints what the ``images`` commands found."""

import json
from collections.abc import Sequence

from goldmatrix.core.console import show, show_table
from goldmatrix.core.sentences import counted, some
from goldmatrix.project.images import ImageState
from goldmatrix.report.wording import size


def show_images(states: Sequence[ImageState], *, as_json: bool) -> int:
    """Returns the exit code."""
    if as_json:
        rows = [vars(state) | {"image": state.image and state.image.model_dump()} for state in states]
        print(json.dumps({"images": rows}, indent=1))
    else:
        for fault in dict.fromkeys(state.fault for state in states if state.fault):
            cells = [cell for state in states if state.fault == fault for cell in state.cells]
            show(f"\nNO IMAGE {some(cells)}", "bold yellow")
            show(f"  {fault}")
        show()
        show_table([["image", "here", "for", "digest or file"], *map(_row, states)])
    return 3 if any(state.fault for state in states) else 0


def _row(state: ImageState) -> list[str]:
    image, others = state.image, len(state.cells) - 1
    here = f"{state.runtime}, {size(image.bytes)}" if image else "failed" if state.fault else "no"
    cells = state.cells[0] + (f" and {counted(others, 'more cell')}" if others else "")
    return [state.name or "-", here, cells, (image and (image.file or image.digest)) or "-"]
