"""Holds what the worker found against what the cell asked for."""

from collections.abc import Iterator, Mapping
from typing import Any

from goldmatrix.cell import Cell, Target, names_gpu, numbers, version_matches
from goldmatrix.protocol import Arithmetic

# A library may imitate float32 with several narrow products, and lose a few bits. TF32 loses thirteen.
_FEWEST_FLOAT32_BITS = 16


def contradictions(
    cell: Cell, found: Mapping[str, Any], arithmetic: Arithmetic, host_has_gpu: bool
) -> list[str]:
    return [
        *_of_hardware(cell, found, host_has_gpu),
        *_of_software(cell, found),
        *_of_precision(found, arithmetic),
    ]


def _of_hardware(cell: Cell, found: Mapping[str, Any], host_has_gpu: bool) -> Iterator[str]:
    if cell.needs_gpu and not names_gpu(cell.gpu_name, found["gpu"]):
        yield f"the GPU is {found['gpu']}, not {cell.gpu}"
    elif cell.gpu and found["architecture"] != cell.architecture:
        yield f"the {cell.gpu} is {found['architecture']}, not {cell.architecture}"
    if cell.cpu not in ("", "native", found["isa"]):
        yield f"torch runs its {found['isa']} kernels, not {cell.cpu}"
    if not cell.gpu and not cell.cpu and found["device"] == "cpu" and found["cuda_built"] and host_has_gpu:
        yield "this torch was built for CUDA, but can't use this machine's GPU (--cpu native judges the CPU)"
    if cell.precision.startswith("tf32") and not Target(found["architecture"], cell.precision).has_tf32:
        yield f"{found['architecture']} has no TF32"
    if str(found["threads"]) != cell.threads:
        yield f"torch uses {found['threads']} threads, not {cell.threads}"


def _of_software(cell: Cell, found: Mapping[str, Any]) -> Iterator[str]:
    # The libraries report fewer parts than their packages have.
    for axis, parts in (("torch", 3), ("python", 3), ("cuda", 2), ("cudnn", 3), ("nccl", 3)):
        wanted = numbers(getattr(cell, axis))
        wanted = (*wanted, 0, 0) if wanted and axis == "torch" else wanted
        if wanted and not version_matches(".".join(map(str, wanted[:parts])), found[axis]):
            yield f"{axis} is {found[axis] or 'missing'}, not {getattr(cell, axis)}"


def _of_precision(found: Mapping[str, Any], arithmetic: Arithmetic) -> Iterator[str]:
    allowed = {"matmul": arithmetic.matmul_bits, "convolution": arithmetic.convolution_bits}
    for operator, bits in found["probe"].items():
        # Truncating, where others round, costs one bit.
        if bits < min(_FEWEST_FLOAT32_BITS, allowed[operator] - 1):
            suspects = [name for name in found["environment"] if "TF32" in name or "FPMATH" in name]
            yield (
                f"float32 {operator} keeps {bits} significand bits, but {found['precision']} needs "
                f"{allowed[operator]}{f' (is it {suspects[0]}?)' if suspects else ''}"
            )
