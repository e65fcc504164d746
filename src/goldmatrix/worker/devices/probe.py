"""Measures the significand bits that float32 matmul and convolution really keep.

An environment variable can override every switch, so the switches prove nothing. Each product here
multiplies by an identity, so any error is the bits that the hardware dropped.
"""

from __future__ import annotations

import math

import torch

from goldmatrix.worker.cases.context import Context

# The narrowest format that a library may use for float32 is bfloat16, and the widest is TF32.
_FEWEST_BITS, _MOST_BITS = 7, 11


def probe(device: str) -> tuple[dict[str, int], dict[str, float]]:
    """The bits that each operator keeps, and its error where no narrower format explains that."""
    t = Context("probe", "float32", device)
    # Aligned, and large enough for a library to choose tensor cores.
    matrix = t.rand(256, 256, low=1, high=2)
    image = t.rand(4, 64, 16, 16, low=1, high=2)
    kernel = torch.zeros(64, 64, 3, 3)
    kernel[:, :, 1, 1] = torch.eye(64)
    # A stride rules out Winograd and FFT, which lose bits of their own.
    convolved = torch.nn.functional.conv2d(image, kernel.to(t.device), stride=2, padding=1)
    pairs = {
        "matmul": ((matrix @ torch.eye(256).to(t.device)).cpu(), matrix.cpu()),
        "convolution": (convolved.cpu(), image[:, :, ::2, ::2].cpu()),
    }
    errors = {name: float((result - exact).abs().max()) for name, (result, exact) in pairs.items()}
    bits = {name: _bits(error) for name, error in errors.items()}
    unexplained = [
        name
        for name, (result, _) in pairs.items()
        if errors[name] != 0 and (bits[name] < _FEWEST_BITS or not _fits_tf32(result))
    ]
    return bits, {name: errors[name] if math.isfinite(errors[name]) else 1.0 for name in unexplained}


def _bits(error: float) -> int:
    if not error < 1:
        return 0
    return 24 if error == 0 else math.floor(-math.log2(error))


def _fits_tf32(result: torch.Tensor) -> bool:
    """The values must lie between 1 and 2."""
    return bool((result * 2.0 ** (_MOST_BITS - 1)).frac().eq(0).all())
