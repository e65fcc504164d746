"""Indexing, scattering, joining, padding and copying."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch
from torch.nn import functional

from _sweep.autodiff import Array, plain, scatter_sum
from _sweep.operands import Operand, data, distinct_indices, indices, mask, weights
from _sweep.table import FLOATS, NUMBERS, SINGLE, each, family
from _sweep.tables.common import IMAGES, ROWS, without

DIMS = each("dim", first=0, last=2)
FILLED = without(ROWS, "empty")
# rows of the table, its width, indices
TABLES = {
    "one": (1, 1, 1),
    "short": (5, 3, 2),
    "tail": (11, 67, 9),
    "block": (64, 64, 600),
    "long": (3, 4, 4000),
}


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [size if axis == dim else old for axis, old in enumerate(shape)]


def spread(index: Array, shape: Sequence[int], dim: int) -> Array:
    """A list of indices along ``dim``, as one for each element."""
    return np.broadcast_to(index.reshape(resized([1] * len(shape), dim, -1)), resized(shape, dim, len(index)))


def places_of(x: Array, index: Array, dim: int) -> Array:
    index = spread(index, x.shape, dim) if index.ndim < x.ndim else index
    return np.take_along_axis(np.arange(x.size).reshape(x.shape), index, dim)


def scatter_add(x: Array, index: Array, source: Array, dim: int) -> Array:
    return x + scatter_sum(source, places_of(x, index, dim), x.shape)


def written(x: Array, places: Array, source: Array) -> Array:
    origins = np.arange(x.size)
    origins[places.ravel()] = x.size + np.arange(places.size)
    return np.concatenate([x.reshape(-1), source.reshape(-1)])[origins].reshape(x.shape)


def scatter(x: Array, index: Array, source: Array, dim: int) -> Array:
    return written(x, places_of(x, index, dim), source)


def scatter_max(x: Array, index: Array, source: Array, dim: int) -> Array:
    y = x.flatten()
    np.maximum.at(y, places_of(x, index, dim).ravel(), source.ravel())
    return y.reshape(x.shape)


def scattering(whole: bool, distinct: bool) -> Any:
    """``whole`` gives an index for each element, and not one list."""

    def operands(*shape: int, dim: int) -> dict[str, Operand]:
        sent = resized(shape, dim, (shape[dim] + 1) // 2 if distinct else shape[dim] + 2)
        listed, axis = (sent, dim) if whole else ([sent[dim]], 0)
        index = distinct_indices(listed, axis, shape[dim]) if distinct else indices(*listed, below=shape[dim])
        return {"x": data(*shape), "index": index, "source": data(*sent)}

    return operands


def along(name: str) -> Any:
    """Wraps a method that takes the dimension before its operands."""

    def call(x: Any, *others: Any, inplace: bool = False, dim: int, **keywords: Any) -> Any:
        return (getattr(torch.Tensor, f"{name}_") if inplace else getattr(torch, name))(
            x, dim, *others, **keywords
        )

    return call


def embedding_bag(table: Array, index: Array, mode: str) -> Array:
    return table[index].sum(1) if mode == "sum" else table[index].mean(1)


def bag_starts(count: int) -> list[int]:
    """Bags of unequal sizes, one of them empty."""
    return [0, count // 3, count // 3, count - 1]


def weighted_bags(table: Array, index: Array, shares: Array) -> Array:
    bags = np.searchsorted(bag_starts(len(index)), np.arange(len(index)), "right") - 1
    return (bags == np.arange(4)[:, None]) * 1.0 @ (table[index] * shares[:, None])


def call_weighted_bags(table: Any, index: Any, shares: Any) -> Any:
    starts = torch.tensor(bag_starts(len(index)), device=index.device)
    return functional.embedding_bag(index, table, starts, mode="sum", per_sample_weights=shares)


def embedding(table: Array, index: Array, padding_idx: int | None) -> Array:
    return np.where((index == padding_idx)[..., None], plain(table)[index], table[index])


def pad(x: Array, pad: Sequence[int], mode: str) -> Array:
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    style: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return np.pad(x, widths, style)


def pixel_shuffle(x: Array) -> Array:
    n, c, h, w = x.shape
    return np.transpose(x.reshape(n, c // 4, 2, 2, h, w), (0, 1, 4, 2, 5, 3)).reshape(n, c // 4, 2 * h, 2 * w)


def pixel_unshuffle(x: Array) -> Array:
    n, c, h, w = x.shape
    return np.transpose(x.reshape(n, c, h // 2, 2, w // 2, 2), (0, 1, 3, 5, 2, 4)).reshape(
        n, 4 * c, h // 2, w // 2
    )


def paddings(*widths: int) -> dict[str, dict[str, Any]]:
    return {mode: {"pad": widths, "mode": mode} for mode in ("constant", "reflect", "replicate", "circular")}


# These operators only move values, so the values' magnitude doesn't matter.
move = family(operands=lambda *shape, **_: {"x": data(*shape)}, sizes=ROWS, dtypes=NUMBERS, values=["normal"])
WRITES = {"sizes": FILLED, "options": DIMS, "forms": "backward inplace"}
ADDS = {"values": ("normal", "nan"), **WRITES}
MASKED = {
    "operands": lambda *shape, **_: {"x": data(*shape), "mask": mask(*shape)},
    "values": ("normal", "nan"),
}
PAIRS = {"operands": lambda *shape, **_: {"x": data(*shape), "y": data(*shape)}, "forms": "backward out"}
TRIANGLES = {"options": each("diagonal", main=0, above=2, below=-1), "forms": "backward inplace out"}
LOOKUPS = {"sizes": TABLES, "dtypes": FLOATS, "values": ("normal", "far")}
# Their operand gives only the length, the dtype and the device.
RAMPS = {"sizes": {"one": (1,), "short": (3,), "tail": (67,), "long": (20011,)}, "forms": ""}

OPERATORS = [
    move(
        "gather",
        lambda x, index, dim: np.take_along_axis(x, index, dim),
        call=along("gather"),
        operands=lambda *shape, dim: without(scattering(True, False)(*shape, dim=dim), "source"),
        sizes=FILLED,
        options=DIMS,
        forms="backward out",
    ),
    move(
        "index_select",
        lambda x, index, dim: np.take(x, index, dim),
        call=along("index_select"),
        operands=lambda *shape, dim: without(scattering(False, False)(*shape, dim=dim), "source"),
        sizes=FILLED,
        options=each("dim", first=0, middle=1, last=2),
        forms="backward out",
    ),
    move("scatter", scatter, call=along("scatter"), operands=scattering(True, True), **WRITES),
    move("scatter_add", scatter_add, call=along("scatter_add"), operands=scattering(True, False), **ADDS),
    move(
        "scatter_reduce_max",
        scatter_max,
        call=lambda x, index, source, dim: x.scatter_reduce(dim, index, source, "amax"),
        operands=scattering(True, False),
        since="1.12",
        **{**ADDS, "forms": ""},
    ),
    move("index_copy", scatter, call=along("index_copy"), operands=scattering(False, True), **WRITES),
    move("index_add", scatter_add, call=along("index_add"), operands=scattering(False, False), **ADDS),
    move(
        "index_fill",
        lambda x, index, dim, value: np.where(np.isin(np.indices(x.shape)[dim], index), value, x),
        call=along("index_fill"),
        operands=lambda *shape, dim, value: without(scattering(False, True)(*shape, dim=dim), "source"),
        **{**WRITES, "options": {name: {**dim, "value": 7} for name, dim in DIMS.items()}},
    ),
    move(
        "index_put",
        lambda x, index, source, dim: scatter_add(x, index, source, dim),
        call=lambda x, index, source, dim: x.index_put((index,), source, accumulate=True),
        operands=scattering(False, False),
        sizes=FILLED,
        options=each("dim", accumulate=0),
    ),
    move(
        "index",
        lambda x, rows, columns: x[rows, :, columns],
        call=lambda x, rows, columns: x[rows, :, columns],
        operands=lambda a, b, c: {
            "x": data(a, b, c),
            "rows": indices(a, 3, below=a),
            "columns": indices(a, 3, below=c),
        },
        sizes=FILLED,
    ),
    move(
        "take",
        lambda x, index: x.reshape(-1)[index],
        operands=lambda *shape: {"x": data(*shape), "index": indices(*shape[1:], below=math.prod(shape))},
        sizes=FILLED,
    ),
    move(
        "masked_fill",
        lambda x, mask, value: np.where(mask, value, x),
        options={"": {"value": 7}},
        forms="backward inplace",
        **MASKED,
    ),
    move("masked_select", lambda x, mask: x[mask], **MASKED),
    move(
        "masked_scatter",
        lambda x, mask, source: written(x, np.flatnonzero(mask), source.reshape(-1)[: mask.sum()]),
        operands=lambda *shape: {"x": data(*shape), "mask": mask(*shape), "source": data(*shape)},
        forms="backward inplace",
    ),
    move("nonzero", np.argwhere, dtypes=("int64", "uint8", "float32"), forms=""),
    move(
        "embedding",
        embedding,
        call=lambda table, index, padding_idx: functional.embedding(index, table, padding_idx),
        operands=lambda rows, width, count, **_: {
            "table": data(rows, width),
            "index": indices(2, count, below=rows),
        },
        options=each("padding_idx", plain=None, padded=0),
        large=(50_000, 32, 20_000),
        **LOOKUPS,
    ),
    move(
        "embedding_bag",
        embedding_bag,
        call=lambda table, index, mode: functional.embedding_bag(index, table, mode=mode),
        operands=lambda rows, width, count, **_: {
            "table": data(rows, width),
            "index": indices(3, count, below=rows),
        },
        options=each("mode", sum="sum", mean="mean"),
        **LOOKUPS,
    ),
    move(
        "embedding_bag_weighted",
        weighted_bags,
        call=call_weighted_bags,
        operands=lambda rows, width, count: {
            "table": data(rows, width),
            "index": indices(count, below=rows),
            "shares": weights(count),
        },
        **LOOKUPS,
    ),
    move(
        "one_hot",
        lambda index, num_classes: np.eye(num_classes, dtype=np.int64)[index],
        operands=lambda a, b, c, num_classes: {"index": indices(a * b, c, below=num_classes)},
        options={"": {"num_classes": 5}},
        dtypes=["int64"],
        forms="",
    ),
    move(
        "cat",
        lambda x, y, dim: np.concatenate([x, y, x], dim),
        call=lambda x, y, **keywords: torch.cat([x, y, x], **keywords),
        sizes=IMAGES,
        options=each("dim", first=0, channels=1, last=3),
        **PAIRS,
    ),
    move(
        "stack",
        lambda x, y, dim: np.stack([x, y], dim),
        call=lambda x, y, **keywords: torch.stack([x, y], **keywords),
        options=DIMS,
        **PAIRS,
    ),
    move(
        "flip",
        lambda x, dims: np.flip(x, dims),
        sizes=IMAGES,
        options=each("dims", last=(3,), channels=(1,), outer=(0, 2)),
    ),
    move(
        "roll",
        lambda x, shifts, dims: np.roll(x, shifts, dims),
        options={"": {"shifts": (1, -3), "dims": (1, 2)}},
    ),
    move("repeat", lambda x: np.tile(x, (2, 1, 3)), call=lambda x: x.repeat(2, 1, 3)),
    move(
        "repeat_interleave",
        lambda x, dim: np.repeat(x, 2, dim),
        call=lambda x, dim: x.repeat_interleave(2, dim),
        sizes=FILLED,
        options=DIMS,
    ),
    move("tril", lambda x, diagonal: np.tril(x, diagonal), values=("normal", "nan"), **TRIANGLES),
    move("triu", lambda x, diagonal: np.triu(x, diagonal), values=("normal", "nan"), **TRIANGLES),
    move("diagonal", lambda x: np.diagonal(x, 0, 1, 2), call=lambda x: x.diagonal(0, 1, 2).clone()),
    move(
        "pad1d",
        pad,
        call="pad",
        sizes={**without(FILLED, "one"), "short": (1, 1, 4)},
        options=paddings(2, 1),
        dtypes=FLOATS,
    ),
    move(
        "pad2d",
        pad,
        call="pad",
        sizes=without(IMAGES, "pixel", "narrow"),
        options=paddings(2, 1, 1, 3),
        dtypes=FLOATS,
    ),
    move(
        "pixel_shuffle",
        pixel_shuffle,
        call=lambda x: functional.pixel_shuffle(x, 2),
        operands=lambda n, c, h, w: {"x": data(n, 4 * c, h, w)},
        sizes=without(IMAGES, "empty"),
    ),
    move(
        "pixel_unshuffle",
        pixel_unshuffle,
        call=lambda x: functional.pixel_unshuffle(x, 2),
        operands=lambda n, c, h, w: {"x": data(n, c, 2 * h, 2 * w)},
        sizes=without(IMAGES, "empty"),
        since="1.8",
    ),
    move(
        "copy",
        lambda x, y: y,
        call=lambda x, y, inplace=False: (x if inplace else torch.empty_like(x)).copy_(y),
        operands=PAIRS["operands"],
        sizes=IMAGES,
        forms="inplace",
    ),
    move(
        "contiguous",
        lambda x, memory_format: x,
        call=lambda x, memory_format: x.clone(memory_format=getattr(torch, memory_format)),
        sizes=IMAGES,
        options=each("memory_format", plain="contiguous_format", to_channels_last="channels_last"),
    ),
    move(
        "transpose_copy",
        lambda x: x.swapaxes(0, 1),
        call=lambda x: x.t().contiguous(),
        sizes={"one": (1, 1), "short": (2, 3), "tail": (35, 67), "block": (130, 270)},
        large=(2000, 1100),
    ),
    move(
        "arange",
        lambda x, step: 3 + step * np.arange(x.size, dtype=x.dtype),
        call=lambda x, step: torch.arange(3, 3 + step * len(x), step, dtype=x.dtype, device=x.device),
        options=each("step", up=1, down=-2),
        dtypes=(*FLOATS, "int64"),
        **RAMPS,
    ),
    move(
        "linspace",
        lambda x: np.linspace(1, 4, len(x)),
        call=lambda x: torch.linspace(1, 4, len(x), dtype=x.dtype, device=x.device),
        dtypes=FLOATS,
        **RAMPS,
    ),
    move(
        "quantize",
        lambda x: np.clip(np.rint(x * 64), -128, 127).astype(np.int8),
        call=lambda x: torch.quantize_per_tensor(x.float(), 2.0**-6, 0, torch.qint8).int_repr(),
        dtypes=SINGLE,
        has_float64=False,
        sizes=IMAGES,
        forms="",
    ),
]
