"""Covers the wanted combinations of settings with few cases, which are called rows here."""

from __future__ import annotations

import itertools
from typing import Callable, Iterable, Mapping, Sequence, Tuple

Setting = Tuple[str, str]  # an axis and its value


def cover(
    axes: Mapping[str, Sequence[str]],
    needs: Iterable[Mapping[str, str]],
    clash: Callable[[Setting, Setting], bool],
) -> list[dict[str, str]]:
    """Each need that is possible goes into the first row with room. Open axes get their first value."""
    settings = [(axis, value) for axis in axes for value in axes[axis]]
    rivals: dict[Setting, set[Setting]] = {setting: set() for setting in settings}
    for a, b in itertools.permutations(settings, 2):
        if a[0] == b[0] or clash(a, b) or clash(b, a):
            rivals[a].add(b)
    # Sets of rows, as the bits of an integer.
    holding, barred = dict.fromkeys(settings, 0), dict.fromkeys(settings, 0)
    rows: list[dict[str, str]] = []

    def put(row: int, setting: Setting) -> None:
        if setting[0] not in rows[row]:
            rows[row][setting[0]] = setting[1]
            holding[setting] |= 1 << row
            for rival in rivals[setting]:
                barred[rival] |= 1 << row

    for need in needs:
        met, full = -1, 0
        for setting in need.items():
            met &= holding.get(setting, 0)
            full |= barred.get(setting, 0)
        if met or any(s not in rivals or not rivals[s].isdisjoint(need.items()) for s in need.items()):
            continue
        row = (~full & (full + 1)).bit_length() - 1
        if row == len(rows):
            rows.append({})
        for setting in need.items():
            put(row, setting)
    for row, axis in itertools.product(range(len(rows)), axes):
        put(row, next((axis, value) for value in axes[axis] if not barred[axis, value] >> row & 1))
    # Rows that differed only in what they left open are the same now.
    return [dict(zip(axes, row)) for row in dict.fromkeys(tuple(row[axis] for axis in axes) for row in rows)]
