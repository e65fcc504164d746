"""The NVIDIA libraries that torch was compiled against, and those that this process really loaded.

torch.cuda.nccl.version() and torch.version.cuda are compiled in, and so blind to another library.
"""

from __future__ import annotations

import contextlib
import ctypes
import re
from pathlib import Path
from typing import Any, Callable

import torch

from goldmatrix.portable.fingerprint import Library


def libraries() -> dict[str, Library]:
    mapped = _mapped_files()
    inside_torch = next((path for path in mapped if Path(path).name == "libtorch_cuda.so"), "")
    found = {}
    for name, (stem, ask, compiled) in _LIBRARIES.items():
        # A wheel's own copy has a hash in its name. cuDNN has parts, which can come from several places.
        paths = [p for p in mapped if re.fullmatch(rf"lib{stem}(-\w{{8}})?\.so[.\d]*", Path(p).name)]
        copies = {path: _ask(path, ask) for path in sorted(paths, key=lambda p: "_" in Path(p).name)}
        # Not every part of cuDNN can tell. A whole library that won't is there all the same.
        copies = {path: version for path, version in copies.items() if version or "_" not in Path(path).name}
        built_with = _safely(compiled)
        path, version = next(iter(copies.items()), (inside_torch if built_with else "", built_with))
        others = {path: other for path, other in copies.items() if other not in (version, "")}
        found[name] = Library(built_with, version, path, others)
    return found


def cudnn_version(number: int | None) -> str:
    return _dotted(number, 1000 if number < 90000 else 10000) if number else ""


def nccl_version(version: int | tuple[Any, ...]) -> str:
    if isinstance(version, int):  # an old torch gives 3003 for 2.10.3
        return _dotted(version, 10000) if version >= 20000 else f"2.{(version - 2000) // 100}.{version % 100}"
    return ".".join(map(str, version[:3]))


def _dotted(number: int, major_unit: int) -> str:
    return f"{number // major_unit}.{number % major_unit // 100}.{number % 100}"


def _mapped_files() -> list[str]:
    try:
        return list(
            dict.fromkeys(
                re.findall(r"(?m)\s(/.*\.so[.\d]*)$", Path("/proc/self/maps").read_text(errors="replace"))
            )
        )
    except OSError:
        return []


def _ask(path: str, ask: Callable[[ctypes.CDLL], str]) -> str:
    """By its path, since the bare name could load another copy."""
    return _safely(lambda: ask(ctypes.CDLL(path)))


def _safely(version: Callable[[], str]) -> str:
    with contextlib.suppress(OSError, AttributeError, RuntimeError):  # it is not there
        return version()
    return ""


def _through_pointer(function: Any, spell: Callable[[int], str]) -> str:
    number = ctypes.c_int()
    return "" if function(ctypes.byref(number)) else spell(number.value)


def _compiled_cudnn() -> str:
    core: Any = torch._C
    return ".".join(map(str, core._cudnn.getCompileVersion()))


_LIBRARIES: dict[str, tuple[str, Callable[[ctypes.CDLL], str], Callable[[], str]]] = {
    "cuda": (
        "cudart",
        lambda library: _through_pointer(
            library.cudaRuntimeGetVersion, lambda n: f"{n // 1000}.{n % 1000 // 10}"
        ),
        lambda: torch.version.cuda or "",
    ),
    "cudnn": (r"cudnn(_\w+)?", lambda library: cudnn_version(library.cudnnGetVersion()), _compiled_cudnn),
    "nccl": (
        "nccl",
        lambda library: _through_pointer(library.ncclGetVersion, nccl_version),
        lambda: nccl_version(torch.cuda.nccl.version()),
    ),
}
