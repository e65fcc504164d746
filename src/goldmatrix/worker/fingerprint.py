"""What this process really runs on, whatever was asked for."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

# Variables that change results. Only these are recorded, since others may hold secrets.
_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "DNNL_DEFAULT_FPMATH_MODE",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)


def fingerprint(device: str) -> dict[str, Any]:
    build = torch.__config__.show()
    machine = {"x86_64": "x86", "amd64": "x86", "arm64": "aarch64"}.get(
        platform.machine().lower(), platform.machine().lower()
    )
    isa = _search(r"CPU capability usage: (.+)", build).lower().replace(" ", "")
    isa = "generic" if isa in ("", "default", "noavx") else isa
    found = {
        "device": device,
        "architecture": f"{machine}-{isa}",
        "isa": isa,
        "cpu": _search(r"model name\s*: (.+)", _read("/proc/cpuinfo")) or platform.machine(),
        "os": platform.platform(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "torch": str(torch.__version__),
        "torch_commit": str(torch.version.git_version)[:12],
        "cuda_built": torch.version.cuda or "",
        "blas": _blas(build),
        "onednn": _search(r"(?:MKL-DNN|oneDNN) v([\d.]+)", build),
        "threads": torch.get_num_threads(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    return {**found, **_gpu()} if device == "cuda" else found


def _blas(build: str) -> str:
    mkl = _search(r"Math Kernel Library Version ([\d.]+)", build)
    return f"mkl {mkl}" if mkl else _search(r"BLAS(?:_INFO)?=(\w+)", build).lower()


def _gpu() -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(0)
    gfx = getattr(properties, "gcnArchName", "").split(":")[0]
    return {
        "architecture": gfx if torch.version.hip else f"sm{properties.major}{properties.minor}",
        "gpu": properties.name,
        "gpu_count": torch.cuda.device_count(),
        "multiprocessors": properties.multi_processor_count,
        "built_for": torch.cuda.get_arch_list(),
        "driver": _search(r"Kernel Module.*?\s(\d+\.[\d.]+)\s", _read("/proc/driver/nvidia/version")),
        "cuda": torch.version.cuda or "",
        "rocm": torch.version.hip or "",
        "cudnn": cudnn_version(torch.backends.cudnn.version()),
        "nccl": _loaded_nccl() or _compiled_nccl(),
        "nccl_built": _compiled_nccl(),
    }


def cudnn_version(number: int | None) -> str:
    return _dotted(number, 1000 if number < 90000 else 10000) if number else ""


def nccl_version(version: int | tuple[Any, ...]) -> str:
    if isinstance(version, int):
        return _dotted(version, 1000 if version < 20000 else 10000)
    return ".".join(map(str, version[:3]))


def _dotted(number: int, major_unit: int) -> str:
    return f"{number // major_unit}.{number % major_unit // 100}.{number % 100}"


def _compiled_nccl() -> str:
    try:
        return nccl_version(torch.cuda.nccl.version())
    except (AttributeError, RuntimeError):  # built without NCCL
        return ""


def _loaded_nccl() -> str:
    """torch only knows the NCCL that it was compiled with. Empty if NCCL is linked statically."""
    # By its mapped path: the bare name could load another copy.
    path = _search(r"(?m)\s(/.*/libnccl(?:-\w{8})?\.so[.\d]*)$", _read("/proc/self/maps"))
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        if path and ctypes.CDLL(path).ncclGetVersion(ctypes.byref(version)) == 0:
            return nccl_version(version.value)
    return ""


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _search(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match.group(1).strip() if match else ""
