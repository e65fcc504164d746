"""Pooling and interpolation. Each works on one axis after another, with a table of windows."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import numpy as np
from torch.nn import functional

from _sweep.autodiff import Array, plain
from _sweep.operands import between, constant, data
from _sweep.table import FLOATS, SINGLE, Operator, each, family
from _sweep.tables.common import IMAGES, without

SIZES: dict[int, dict[str, Any]] = {
    1: {"empty": (0, 4, 6), "one": (1, 1, 7), "short": (2, 3, 5), "tail": (2, 19, 35), "block": (4, 32, 320)},
    2: IMAGES,
    3: {
        "one": (1, 1, 4, 7, 6),
        "short": (2, 3, 3, 4, 5),
        "tail": (2, 19, 3, 5, 7),
        "block": (2, 32, 8, 8, 10),
    },
}
# For an axis of some length: the positions in each window, and their weights.
Windows = Callable[[int], "tuple[Array, Array]"]


def weighted(x: Array, windows: Windows) -> Array:
    for axis in range(2, x.ndim):
        places, shares = windows(x.shape[axis])
        x = np.moveaxis((np.moveaxis(x, axis, -1)[..., places] * shares).sum(-1), -1, axis)
    return x


def strongest(x: Array, windows: Windows) -> Array:
    for axis in range(2, x.ndim):
        found = np.moveaxis(x, axis, -1)[..., windows(x.shape[axis])[0]]
        x = np.moveaxis(np.take_along_axis(found, plain(found).argmax(-1)[..., None], -1)[..., 0], -1, axis)
    return x


def spans(members: Sequence[Sequence[int]], divisors: Sequence[int]) -> tuple[Array, Array]:
    """A short window repeats its last position, with no weight."""
    steps, counts = np.arange(max(map(len, members))), np.array([[len(window)] for window in members])
    places = [[window[min(step, len(window) - 1)] for step in range(len(steps))] for window in members]
    return np.array(places), (steps < counts) / np.array(divisors)[:, None]


def sliding(
    kernel_size: int,
    stride: int,
    padding: int = 0,
    dilation: int = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Windows:
    def windows(size: int) -> tuple[Array, Array]:
        reach = dilation * (kernel_size - 1) + 1
        count = (math.ceil if ceil_mode else math.floor)((size + 2 * padding - reach) / stride) + 1
        starts = [start for start in range(-padding, count * stride - padding, stride) if start < size]
        members = [[p for p in range(start, start + reach, dilation) if 0 <= p < size] for start in starts]
        padded = [min(start + reach, size + padding) - start for start in starts]
        return spans(members, padded if count_include_pad else list(map(len, members)))

    return windows


def adaptive(count: Callable[[int], int]) -> Windows:
    def windows(size: int) -> tuple[Array, Array]:
        n = count(size)
        members = [range(i * size // n, -(-(i + 1) * size // n)) for i in range(n)]
        return spans(members, list(map(len, members)))

    return windows


def tent(distance: Array) -> Array:
    return np.maximum(0, 1 - distance)


def cubic(a: float) -> Callable[[Array], Array]:
    """Keys' cubic interpolation kernel."""
    return lambda d: np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, (d < 2) * a * (d - 1) * (d - 2) ** 2)


def filtered(
    kernel: Callable[[Array], Array], count: Callable[[int], int], aligned: bool, antialias: bool
) -> Windows:
    def windows(size: int) -> tuple[Array, Array]:
        n = count(size)
        steps = np.arange(n)[:, None]
        spacing = 1 / FACTOR if count is TARGETS["factor"] else size / n
        centres = steps * (size - 1) / max(1, n - 1) if aligned else (steps + 0.5) * spacing - 0.5
        stretch = max(1, size / n) if antialias else 1
        places = np.floor(centres).astype(int) + np.arange(
            -math.ceil(2 * stretch), math.ceil(2 * stretch) + 1
        )
        shares = kernel(np.abs(places - centres) / stretch)
        if antialias:  # it drops what lies outside, where the others repeat the edge
            shares = shares * ((places >= 0) & (places < size))
        return places.clip(0, size - 1), shares / shares.sum(1, keepdims=True)

    return windows


def nearest(count: Callable[[int], int], offset: float) -> Windows:
    def windows(size: int) -> tuple[Array, Array]:
        steps = np.arange(count(size))[:, None] + offset
        return (steps * (1 / FACTOR) if count is TARGETS["factor"] else steps * size // count(size)).astype(
            int
        ), 1.0

    return windows


# Given as scale_factor, it spaces the samples whatever the rounded size is. Its inverse is exact in binary.
FACTOR = 1.6
TARGETS: dict[str, Callable[[int], int]] = {
    "up": lambda size: 2 * size + 1,
    "double": lambda size: 2 * size,
    "down": lambda size: (size + 1) // 2,
    "same": lambda size: size,
    "factor": lambda size: int(size * FACTOR),
    # Its ratio is exact in binary, so no rounding decides between two neighbours.
    "power": lambda size: 2 ** size.bit_length(),
}


def interpolation(
    name: str,
    dimensions: int,
    mode: str,
    windows: Callable[..., Windows],
    options: Any,
    antialias: bool = False,
    **own: Any,
) -> Operator:
    def call(x: Any, target: str, **keywords: Any) -> Any:
        keywords.update({"antialias": True} if antialias else {})
        if target == "factor":
            return functional.interpolate(x, scale_factor=FACTOR, mode=mode, **keywords)
        return functional.interpolate(x, [TARGETS[target](n) for n in x.shape[2:]], mode=mode, **keywords)

    def formula(x: Array, target: str, **keywords: Any) -> Array:
        return weighted(x, windows(TARGETS[target], **keywords))

    sizes = {
        **SIZES[dimensions],
        "block": {1: (4, 32, 160), 2: (2, 32, 12, 16), 3: (2, 16, 4, 6, 8)}[dimensions],
        "long": (1, 1, *[2] * (dimensions - 1), 601),  # past the integers that bfloat16 holds
    }
    never = [{"size": "long", "dtype": "float32"}]
    return resampler(
        f"interpolate_{name}", formula, call=call, sizes=sizes, never=never, options=options, **own
    )


def smooth(
    name: str, dimensions: int, kernel: Callable[[Array], Array], antialias: bool = False, **own: Any
) -> Operator:
    options = {
        target: {"target": target, "align_corners": False}
        for target in ("up", "down", "same", "double", "factor")
    }
    if not antialias:
        options["aligned"] = {"target": "up", "align_corners": True}
    mode = name.partition("_")[0]

    def windows(count: Callable[[int], int], align_corners: bool) -> Windows:
        return filtered(kernel, count, align_corners, antialias)

    return interpolation(name, dimensions, mode, windows, options, antialias, **own)


def grid_sample(x: Array, grid: Array, padding_mode: str, align_corners: bool) -> Array:
    corners = []
    for along, size in ((grid[..., 1], x.shape[2]), (grid[..., 0], x.shape[3])):
        at = (along + 1) / 2 * (size - 1) if align_corners else ((along + 1) * size - 1) / 2
        places = [np.floor(at).astype(int) + step for step in (0, 1)]
        inside = [(padding_mode == "border") | ((p >= 0) & (p < size)) for p in places]
        corners.append([(p.clip(0, size - 1), tent(abs(at - p)) * ok) for p, ok in zip(places, inside)])
    samples = np.arange(len(x))[:, None, None]
    parts = (x[samples, :, i, j] * (a * b)[..., None] for i, a in corners[0] for j, b in corners[1])
    return np.moveaxis(np.stack(list(parts)).sum(0), -1, 1)


def pools(n: int) -> list[Operator]:
    sizes = without(SIZES[n], "pixel", "narrow")
    plain_and_padded = {
        "plain": {"kernel_size": 2, "stride": 2},
        "padded": {"kernel_size": 3, "stride": 2, "padding": 1},
        "ceil": {"kernel_size": 2, "stride": 2, "ceil_mode": True},
        "gapped": {"kernel_size": 1, "stride": 3, "ceil_mode": True},
    }
    wide = {"kernel_size": 3, "stride": 1, "padding": 1}
    selection = {"selects": True, "values": ("normal", "nan", "inf")}
    counts = each("output_size", uneven=3, single=1)
    return [
        resampler(
            f"max_pool{n}d",
            lambda x, **keywords: strongest(x, sliding(**keywords)),
            sizes=sizes,
            options={**plain_and_padded, "dilated": {"kernel_size": 2, "stride": 1, "dilation": 2}},
            dtypes=(*FLOATS, "int64") if n == 2 else FLOATS,
            **selection,
        ),
        resampler(
            f"avg_pool{n}d",
            lambda x, **keywords: weighted(x, sliding(**keywords)),
            sizes=sizes,
            options={**plain_and_padded, "uncounted": {**wide, "count_include_pad": False}},
            values=("normal", "far", "nan"),
        ),
        resampler(
            f"adaptive_max_pool{n}d",
            lambda x, output_size: strongest(x, adaptive(lambda _: output_size)),
            sizes=SIZES[n],
            options=counts,
            **selection,
        ),
        resampler(
            f"adaptive_avg_pool{n}d",
            lambda x, output_size: weighted(x, adaptive(lambda _: output_size)),
            sizes={**SIZES[n], "long": (1, 2, 100, 103)} if n == 2 else SIZES[n],
            options=counts,
            values=("normal", "far", "nan"),
            large=(2, 4, 512, 512) if n == 2 else (),
        ),
    ]


# No NaN by default: a neighbour of no weight may or may not pass one on.
resampler = family(operands=lambda *shape, **_: {"x": data(*shape)}, values=("normal", "far"))
STEPS = each("target", up="power", double="double", down="down", same="same", factor="factor")
COPIES: dict[str, Any] = {"values": ("normal", "nan")}

OPERATORS = [
    *pools(1),
    *pools(2),
    *pools(3),
    interpolation("nearest1d", 1, "nearest", lambda count: nearest(count, 0), STEPS, **COPIES),
    interpolation(
        "nearest", 2, "nearest", lambda count: nearest(count, 0), STEPS, dtypes=(*FLOATS, "uint8"), **COPIES
    ),
    interpolation("nearest3d", 3, "nearest", lambda count: nearest(count, 0), STEPS, **COPIES),
    interpolation(
        "nearest_exact", 2, "nearest-exact", lambda count: nearest(count, 0.5), STEPS, since="1.11", **COPIES
    ),
    interpolation("area", 2, "area", adaptive, each("target", down="down", up="up")),
    smooth("linear", 1, tent),
    smooth("bilinear", 2, tent, large=(8, 16, 64, 64)),
    smooth("trilinear", 3, tent),
    smooth("bicubic", 2, cubic(-0.75)),
    smooth("bilinear_antialias", 2, tent, antialias=True, since="1.11"),
    smooth("bicubic_antialias", 2, cubic(-0.5), antialias=True, since="1.11"),
    resampler(
        "grid_sample",
        grid_sample,
        operands=lambda n, c, h, w, **_: {
            "x": data(n, c, h, w),
            "grid": constant(between(n, h + 1, w + 2, 2, low=-1.2, high=1.2)),
        },
        sizes=IMAGES,
        options={
            "zeros": {"padding_mode": "zeros", "align_corners": False},
            "border": {"padding_mode": "border", "align_corners": True},
        },
        dtypes=SINGLE,
    ),
]
