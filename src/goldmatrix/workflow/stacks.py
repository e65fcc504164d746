"""The stack behind a result."""

from collections.abc import Mapping
from typing import Any

# The parts of a fingerprint that can move bits. A lock keeps them.
_STACK = ("torch", "torch_commit", "threads")
_STACK_OF = {"cpu": ("cpu", "blas", "onednn"), "cuda": ("gpu", "driver", "cuda", "rocm", "cudnn", "nccl")}
_IMPLIED_BY_TARGET = ("ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")


def stack_of(fingerprint: Mapping[str, Any], *, whole: bool = False) -> dict[str, str]:
    """``whole`` adds what the stacks of one target have in common."""
    keys = ("architecture", "precision") * whole + (*_STACK, *_STACK_OF[fingerprint["device"]])
    variables = {k: v for k, v in fingerprint["environment"].items() if k not in _IMPLIED_BY_TARGET}
    return {key: str(fingerprint[key]) for key in keys if fingerprint.get(key)} | variables
