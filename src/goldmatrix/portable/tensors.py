"""Named tensors without torch: their digests and their safetensors files.

The worker shares this module, and a stack under test may lack the safetensors package. Large files
are mapped, not read, so the controller's memory doesn't follow their size.
"""

from __future__ import annotations

import functools
import hashlib
import json
import mmap
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, Collection, Iterator, Mapping, NamedTuple

import numpy as np

Array = np.ndarray

_MAP_FROM_BYTES, _PIECE_BYTES = 1 << 20, 4 << 20


class FloatFormat(NamedTuple):
    bits: int  # of the significand, the implicit one included
    smallest_normal: float
    largest: float

    @property
    def roundoff(self) -> float:
        return 2.0**-self.bits


FLOATS = {
    "float64": FloatFormat(53, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023),
    "float32": FloatFormat(24, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
    "float16": FloatFormat(11, 2.0**-14, 65504.0),
    "bfloat16": FloatFormat(8, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
}

# dtype: its name in a safetensors header, and the NumPy type that holds its bits
_STORAGE = {
    "float64": ("F64", "<f8"),
    "float32": ("F32", "<f4"),
    "float16": ("F16", "<f2"),
    "bfloat16": ("BF16", "<u2"),
    "int64": ("I64", "<i8"),
    "int32": ("I32", "<i4"),
    "int16": ("I16", "<i2"),
    "int8": ("I8", "i1"),
    "uint8": ("U8", "u1"),
    "bool": ("BOOL", "?"),
}
DTYPES = tuple(_STORAGE)
_BY_CODE = {code: dtype for dtype, (code, _) in _STORAGE.items()}


@functools.lru_cache(maxsize=None)  # NumPy works the name out each time, which costs a small case 5%
def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


class Tensor(NamedTuple):
    """A C-contiguous array. NumPy has no bfloat16, so ``data`` then holds the bits as uint16."""

    dtype: str
    data: Array

    @classmethod
    def from_values(cls, values: Array, dtype: str) -> Tensor:
        """Hold values that ``dtype`` can represent. Every NaN gets the same bits."""
        wide = np.array(values, dtype="<f4" if dtype == "bfloat16" else _STORAGE[dtype][1], order="C")
        if dtype in FLOATS:
            wide[np.isnan(wide)] = np.nan
        if dtype == "bfloat16":
            return cls(dtype, (wide.reshape(-1).view("<u4") >> 16).astype("<u2").reshape(wide.shape))
        return cls(dtype, wide)

    def values(self, start: int = 0, stop: int | None = None) -> Array:
        """A flat slice: floats as float64, integers as they are."""
        part = self.narrow(start, stop)
        return part.astype(np.float64) if self.dtype in FLOATS else part

    def narrow(self, start: int = 0, stop: int | None = None) -> Array:
        """A flat slice, with halves as float32. It may be the tensor's own memory."""
        part = self.data.reshape(-1)[start:stop]
        if stop is not None and start * part.itemsize // _PIECE_BYTES != stop * part.itemsize // _PIECE_BYTES:
            self._release_pages()
        if self.dtype == "bfloat16":
            part = (part.astype("<u4") << 16).view("<f4")
        return part.astype(np.float32) if self.dtype == "float16" else part

    def pieces(self) -> Iterator[memoryview]:
        """The tensor's bytes, a few megabytes at a time."""
        raw = self.data.reshape(-1).view(np.uint8).data
        for start in range(0, len(raw), _PIECE_BYTES):
            yield raw[start : start + _PIECE_BYTES]
            if len(raw) >= _MAP_FROM_BYTES:
                self._release_pages()

    def _release_pages(self) -> None:
        """The pages of a mapped file would otherwise count as this process's memory, once they are read."""
        owner: Any = self.data
        while isinstance(owner, (np.ndarray, memoryview)):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, mmap.mmap) and not self.data.flags.writeable:
            owner.madvise(mmap.MADV_DONTNEED)


Tensors = Mapping[str, Tensor]


def digest(tensors: Tensors) -> str:
    """128 bits of a SHA-256 over the names, dtypes, shapes and bits. Locks store it: never change it."""
    sha = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        sha.update(json.dumps([name, tensor.dtype, tensor.data.shape]).encode())
        for piece in tensor.pieces():
            sha.update(piece)
    return sha.hexdigest()[:32]


def are_identical(first: Tensor, second: Tensor) -> bool:
    """Whether they have the same dtype, shape and bits. It stops at the first difference."""
    if (first.dtype, first.data.shape) != (second.dtype, second.data.shape):
        return False
    return all(a.tobytes() == b.tobytes() for a, b in zip(first.pieces(), second.pieces()))


def write(file: BinaryIO, tensors: Tensors, metadata: Mapping[str, str] | None = None) -> None:
    # Widest first keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].data.itemsize, name))
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name in names:
        dtype, data = tensors[name]
        span = [offset, offset + data.nbytes]
        header[name] = {"dtype": _STORAGE[dtype][0], "shape": data.shape, "data_offsets": span}
        offset = span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for name in names:
        file.writelines(tensors[name].pieces())


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a file. Raises ValueError if it is damaged."""
    with path.open("rb") as file:
        small = path.stat().st_size < _MAP_FROM_BYTES
        content = file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        start = 8 + struct.unpack("<Q", content[:8])[0]
        header = json.loads(content[8:start])
        metadata = header.pop("__metadata__", {})
        tensors = {}
        for name, item in header.items():
            dtype, (begin, end) = _BY_CODE[item["dtype"]], item["data_offsets"]
            data = np.frombuffer(memoryview(content)[start + begin : start + end], _STORAGE[dtype][1])
            tensors[name] = Tensor(dtype, data.reshape(item["shape"]))
    except (struct.error, AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"not a whole safetensors file ({error})") from error
    return tensors, metadata


def path_in(folder: Path, tensors_digest: str) -> Path:
    """Where a run keeps the tensors that have this digest."""
    return folder / f"{tensors_digest}.safetensors"


def save(folder: Path, tensors: Tensors) -> str:
    """Writes them into a run's folder, and returns their digest.

    The write needs no rename: whoever else writes that name writes the same bytes, and completes the file.
    """
    name = digest(tensors)
    descriptor = os.open(path_in(folder, name), os.O_WRONLY | os.O_CREAT, 0o666)
    with os.fdopen(descriptor, "wb", buffering=1 << 16) as file:
        write(file, tensors)
    return name


def blank(tensors: Tensors, allowed: Collection[str] = ()) -> list[str]:
    """The names of the tensors that hold no finite value. ``allowed`` may have "empty" and "nonfinite"."""

    def is_blank(tensor: Tensor) -> bool:
        if not tensor.data.size:
            return "empty" not in allowed
        if "nonfinite" in allowed or tensor.dtype not in FLOATS:
            return False
        starts = range(0, tensor.data.size, 4096)
        return not any(np.isfinite(tensor.narrow(start, start + 4096)).any() for start in starts)

    return [name for name, tensor in tensors.items() if is_blank(tensor)]
