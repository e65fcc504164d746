"""What this process really runs on, whatever was asked for."""

from __future__ import annotations

import dataclasses
import os
import platform
import re
from pathlib import Path

import numpy as np
import torch

from goldmatrix.portable.fingerprint import Fingerprint
from goldmatrix.worker.devices.libraries import libraries
from goldmatrix.worker.devices.probe import probe
from goldmatrix.worker.devices.switches import HAS_DISPATCH_MODES, Switches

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


def survey(device: str, switches: Switches) -> Fingerprint:
    """The fingerprint of a cell, with its switches set."""
    switches.reset(0)
    with switches.hardware():
        bits, errors = probe(device)  # first, so that the libraries are loaded when they are named
    found = fingerprint(device)
    return dataclasses.replace(
        found,
        architecture=switches.emulated or found.architecture,
        precision=switches.precision,
        switches=switches.describe(),
        probe=bits,
        probe_errors=errors,
        flushes_denormals=switches.denormals.cause,
    )


def fingerprint(device: str) -> Fingerprint:
    build = torch.__config__.show()
    machine = {"x86_64": "x86", "amd64": "x86", "arm64": "aarch64"}.get(
        platform.machine().lower(), platform.machine().lower()
    )
    isa = _search(r"CPU capability usage: (.+)", build).lower().replace(" ", "")
    isa = "generic" if isa in ("", "default", "noavx") else isa
    found = Fingerprint(
        device=device,
        architecture=f"{machine}-{isa}",
        isa=isa,
        cpu=_search(r"model name\s*: (.+)", _read("/proc/cpuinfo")) or platform.machine(),
        os=platform.platform(),
        python=platform.python_version(),
        numpy=np.__version__,
        torch=str(torch.__version__),
        torch_commit=str(torch.version.git_version)[:12],
        torch_folder=str(Path(torch.__file__).parent),
        cuda_built=torch.version.cuda or "",
        blas=_blas(build),
        onednn=_search(r"(?:MKL-DNN|oneDNN) v([\d.]+)", build),
        threads=torch.get_num_threads(),
        dispatch_modes=HAS_DISPATCH_MODES,
        environment={name: os.environ[name] for name in _VARIABLES if name in os.environ},
    )
    return _with_gpu(found) if device == "cuda" else found


def gpu_fault() -> str:
    """Why this torch can use no GPU, in the driver's words; empty if it can."""
    try:
        torch.cuda.init()  # raises the real cause, where is_available() only says no
    except (AssertionError, RuntimeError) as error:
        return " ".join(str(error).split())[:600]
    return ""


def _blas(build: str) -> str:
    mkl = _search(r"Math Kernel Library Version ([\d.]+)", build)
    return f"mkl {mkl}" if mkl else _search(r"BLAS(?:_INFO)?=(\w+)", build).lower()


def _with_gpu(found: Fingerprint) -> Fingerprint:
    properties = torch.cuda.get_device_properties(0)
    loaded = libraries()
    gfx = getattr(properties, "gcnArchName", "").split(":")[0]
    return dataclasses.replace(
        found,
        architecture=gfx if torch.version.hip else f"sm{properties.major}{properties.minor}",
        gpu=properties.name,
        gpu_count=torch.cuda.device_count(),
        multiprocessors=properties.multi_processor_count,
        built_for=torch.cuda.get_arch_list(),
        driver=_search(r"Kernel Module.*?\s(\d+\.[\d.]+)\s", _read("/proc/driver/nvidia/version")),
        rocm=torch.version.hip or "",
        cuda=loaded["cuda"].loaded,
        cudnn=loaded["cudnn"].loaded,
        nccl=loaded["nccl"].loaded,
        libraries=loaded,
    )


def lacking_kernels() -> str:
    """Why this torch can't compute on the GPU; empty if it can."""
    built_for, properties = torch.cuda.get_arch_list(), torch.cuda.get_device_properties(0)
    own = (properties.major, properties.minor)
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([a-z]?)", " ".join(built_for)):
        code = (int(major), int(minor))
        # A binary serves the rest of its family, and PTX every later GPU. sm_90a serves one GPU alone.
        if code == own or (
            code < own and suffix != "a" and (code[0] == own[0] or (kind, suffix) == ("compute", ""))
        ):
            return ""
    if torch.version.hip or not built_for:
        return ""
    return (
        f"this torch has no kernels for the {properties.name} (sm_{own[0]}{own[1]}): "
        f"it was built for {', '.join(built_for)}"
    )


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _search(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match.group(1).strip() if match else ""
