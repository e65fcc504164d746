"""Fourier transforms, against the DFT as a matrix. A complex array has a last dimension of two."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from _sweep.autodiff import Array
from _sweep.operands import data
from _sweep.table import SINGLE, each, family

# "tail" is prime, which takes another algorithm than a power of two.
SIZES = {
    "one": (1, 1, 1),
    "short": (2, 3, 6),
    "tail": (3, 5, 67),
    "mixed": (1, 12, 210),
    "block": (4, 32, 256),
}
DIMS = each("dim", last=2, middle=1)
WINDOW, HOP = 16, 4


def dft(real: Array, imaginary: Array, dim: int, sign: int = -1) -> tuple[Array, Array]:
    steps = np.arange(real.shape[dim])
    angles = sign * 2 * np.pi * (np.outer(steps, steps) % len(steps)) / len(steps)
    cos, sin = np.cos(angles), np.sin(angles)
    real, imaginary = real.swapaxes(dim, -1), imaginary.swapaxes(dim, -1)
    return (real @ cos - imaginary @ sin).swapaxes(dim, -1), (real @ sin + imaginary @ cos).swapaxes(dim, -1)


def rfft(x: Array, dim: int) -> Array:
    return np.take(np.stack(dft(x, np.zeros(x.shape), dim), -1), range(x.shape[dim] // 2 + 1), dim)


def rfft2(x: Array) -> Array:
    half = rfft(x, 2)
    return np.stack(dft(half[..., 0], half[..., 1], 1), -1)


def irfft(real: Array, imaginary: Array, dim: int) -> Array:
    """For an odd length, whose spectrum has no Nyquist term."""
    count = real.shape[dim]
    mirror = [*range(count), *range(count - 1, 0, -1)]
    signs = np.sign([0, *range(1, count), *range(1 - count, 0)]).reshape(-1, *[1] * (2 - dim))
    return dft(np.take(real, mirror, dim), np.take(imaginary, mirror, dim) * signs, dim, 1)[0] / len(mirror)


def parts(z: torch.Tensor) -> torch.Tensor:
    return torch.stack([z.real, z.imag], -1)


def call_irfft(real: Any, imaginary: Any, dim: int) -> Any:
    # cuFFT leaves the result undefined unless the constant term is real.
    imaginary = imaginary.index_fill(dim, torch.tensor([0], device=real.device), 0)
    return torch.fft.irfft(torch.complex(real, imaginary), 2 * real.shape[dim] - 1, dim)


def stft(x: Array, window: Array) -> Array:
    padded = np.pad(x, [(0, 0), (WINDOW // 2, WINDOW // 2)], "reflect")
    frames = padded[:, np.arange(0, x.shape[1] + 1, HOP)[:, None] + np.arange(WINDOW)]
    return rfft(frames * window, 2).swapaxes(1, 2)


# Half-precision FFTs exist only on GPUs, and only for powers of two.
transform = family(operands=lambda *shape, **_: {"x": data(*shape)}, sizes=SIZES, dtypes=SINGLE, since="1.8")
COMPLEX = {"operands": lambda *shape, **_: {"real": data(*shape), "imaginary": data(*shape)}, "options": DIMS}

OPERATORS = [
    transform(
        "rfft",
        rfft,
        call=lambda x, dim: parts(torch.fft.rfft(x, dim=dim)),
        options=DIMS,
        large=(2, 512, 1024),
    ),
    transform("rfft2", rfft2, call=lambda x: parts(torch.fft.rfft2(x))),
    transform("irfft", irfft, call=call_irfft, **COMPLEX),
    transform(
        "fft",
        lambda real, imaginary, dim: np.stack(dft(real, imaginary, dim), -1),
        call=lambda real, imaginary, dim: parts(torch.fft.fft(torch.complex(real, imaginary), dim=dim)),
        **COMPLEX,
    ),
    transform(
        "ifft",
        lambda real, imaginary, dim: np.stack(dft(real, imaginary, dim, 1), -1) / real.shape[dim],
        call=lambda real, imaginary, dim: parts(torch.fft.ifft(torch.complex(real, imaginary), dim=dim)),
        **COMPLEX,
    ),
    transform(
        "stft",
        stft,
        call=lambda x, window: parts(torch.stft(x, WINDOW, HOP, window=window, return_complex=True)),
        operands=lambda batch, samples: {"x": data(batch, samples), "window": data(WINDOW)},
        sizes={"one": (1, 16), "tail": (3, 67), "block": (4, 2048)},
        values=("normal", "far"),
    ),
]
