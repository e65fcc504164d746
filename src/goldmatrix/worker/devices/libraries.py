"""The NVIDIA libraries that torch was compiled against, and those that this process really loaded.

torch.cuda.nccl.version() and torch.version.cuda are constants, so they miss a library that was swapped.
"""

from __future__ import annotations

import contextlib
import ctypes
import re
from pathlib import Path
from typing import Any, Callable

import torch

from goldmatrix.portable.fingerprint import Library
from goldmatrix.worker.devices.fingerprint import mapped_libraries


def libraries() -> dict[str, Library]:
    mapped = mapped_libraries()
    inside_torch = next((path for path in mapped if Path(path).name == "libtorch_cuda.so"), "")
    found = {}
    for name, (stem, ask, compiled) in _LIBRARIES.items():
        # A wheel's own copy has a hash in its name. cuDNN has parts, which can come from several places.
        paths = [p for p in mapped if re.fullmatch(rf"lib{stem}(-\w{{8}})?\.so[.\d]*", Path(p).name)]
        copies = {path: _ask(path, ask) for path in sorted(paths, key=lambda p: "_" in Path(p).name)}
        # Some parts of cuDNN report no version: drop those. A main library is kept even without one.
        copies = {path: version for path, version in copies.items() if version or "_" not in Path(path).name}
        built_with = _safely(compiled)
        path, version = next(iter(copies.items()), (inside_torch if built_with else "", built_with))
        others = {path: other for path, other in copies.items() if other not in (version, "")}
        found[name] = Library(built_with, version, path, others)
    return found


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def cudnn_version(number: int | None) -> str:
    return _dotted(number, 1000 if number < 90000 else 10000) if number else ""


def nccl_version(version: int | tuple[Any, ...]) -> str:
    if isinstance(version, int):  # an old torch gives 3003 for 2.10.3
        return _dotted(version, 10000) if version >= 20000 else f"2.{(version - 2000) // 100}.{version % 100}"
    return ".".join(map(str, version[:3]))


def _dotted(number: int, major_unit: int) -> str:
    return f"{number // major_unit}.{number % major_unit // 100}.{number % 100}"


def _ask(path: str, ask: Callable[[ctypes.CDLL], str]) -> str:
    """Opens the library by its path, because its bare name could load another copy."""
    return _safely(lambda: ask(ctypes.CDLL(path)))


def _safely(version: Callable[[], str]) -> str:
    with contextlib.suppress(OSError, AttributeError, RuntimeError):  # the library or function is missing
        return version()
    return ""


def _through_pointer(function: Any, spell: Callable[[int], str]) -> str:
    number = ctypes.c_int()
    return "" if function(ctypes.byref(number)) else spell(number.value)


def _compiled_cudnn() -> str:
    core: Any = torch._C
    return ".".join(map(str, core._cudnn.getCompileVersion()))


# For each library: a pattern for its file's name, how to ask that file, and the version compiled in.
_LIBRARIES: dict[str, tuple[str, Callable[[ctypes.CDLL], str], Callable[[], str]]] = {
    "cuda": (
        "cudart",
        lambda library: _through_pointer(library.cudaRuntimeGetVersion, _cuda_version),
        lambda: torch.version.cuda or "",
    ),
    "cudnn": (r"cudnn(_\w+)?", lambda library: cudnn_version(library.cudnnGetVersion()), _compiled_cudnn),
    "nccl": (
        "nccl",
        lambda library: _through_pointer(library.ncclGetVersion, nccl_version),
        lambda: nccl_version(torch.cuda.nccl.version()),
    ),
}
