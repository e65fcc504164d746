"""Measures the significand bits that float32 matmul and convolution really keep.

An environment variable can override every switch, so the switches prove nothing. Each product here only
selects its input, so any error is what the hardware cut off.
"""

from __future__ import annotations

import math

import torch

from goldmatrix.worker.context import Context


def kept_bits(device: str) -> dict[str, int]:
    t = Context("probe", "float32", device)
    # Aligned, and large enough for a library to choose tensor cores.
    matrix = t.rand(256, 256, low=1, high=2)
    image = t.rand(4, 64, 16, 16, low=1, high=2)
    kernel = torch.zeros(64, 64, 3, 3)
    kernel[:, :, 1, 1] = torch.eye(64)
    # A stride rules out Winograd and FFT, which lose bits of their own.
    convolved = torch.nn.functional.conv2d(image, kernel.to(t.device), stride=2, padding=1)
    return {
        "matmul": _bits(matrix @ torch.eye(256).to(t.device), matrix),
        "convolution": _bits(convolved, image[:, :, ::2, ::2]),
    }


def _bits(result: torch.Tensor, exact: torch.Tensor) -> int:
    error = float((result.cpu() - exact.cpu()).abs().max())
    if not error < 1:
        return 0
    return 24 if error == 0 else math.floor(-math.log2(error))
