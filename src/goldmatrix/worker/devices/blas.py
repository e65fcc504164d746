"""The BLAS libraries that this process has loaded, for torch or for NumPy."""

from __future__ import annotations

import contextlib
import ctypes
import re
from pathlib import Path
from typing import Any, Iterable

# MKL has a file for each core type. A wheel's MKL has no file, since it is linked into torch.
_NAMES = re.compile(r"lib((scipy_)?openblas|c?blas|flexiblas|blis|mkl_rt|mkl_(def|mc|avx)|armpl|nvpl_blas)")
# The wheels of NumPy and SciPy rename their copy's functions.
_OPENBLAS = [f"{prefix}openblas_get_{{}}{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_")]


def blas_files(mapped: Iterable[str]) -> dict[str, str]:
    """By path, the version of each and the core type whose kernels it has chosen, as far as it tells."""
    return {path: _described(path) for path in mapped if _NAMES.match(Path(path).name)}


def _described(path: str) -> str:
    if kernels := re.match(r"libmkl_((?!rt)\w+)", Path(path).name):
        return f"MKL's {kernels[1]} kernels"
    with contextlib.suppress(OSError):  # the file may have been replaced since it was loaded
        library = ctypes.CDLL(path)
        if hasattr(library, "flexiblas_current_backend"):
            library.flexiblas_current_backend(name := ctypes.create_string_buffer(200), ctypes.c_size_t(200))
            return f"FlexiBLAS, with the backend {name.value.decode()}"
        for form in _OPENBLAS:
            if hasattr(library, form.format("config")):
                version, core = (_text(getattr(library, form.format(n))) for n in ("config", "corename"))
                return f"{' '.join(version.split()[:2])}, {core} kernels"
        if hasattr(library, "bli_info_get_version_str"):
            core = _text(library.bli_arch_string, library.bli_arch_query_id())
            return f"BLIS {_text(library.bli_info_get_version_str)}, {core} kernels"
        if hasattr(library, "MKL_Get_Version_String"):
            library.MKL_Get_Version_String(text := ctypes.create_string_buffer(200), 200)
            return "MKL " + "".join(re.findall(r"Version (\S+)", text.value.decode()))
    return ""


def _text(function: Any, *arguments: object) -> str:
    function.restype = ctypes.c_char_p
    return str(function(*arguments).decode())
