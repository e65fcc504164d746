"""Sets torch's global switches, so that no case inherits what another one left behind."""

from __future__ import annotations

import contextlib
import random
import sys
from typing import Any, ContextManager, Iterable, Literal

import numpy as np
import torch

from goldmatrix.worker.devices.denormals import Denormals

Switch = Literal["matmul", "conv", "rnn"]

# Earlier dispatch modes are missing or too different.
HAS_DISPATCH_MODES = int(torch.__version__.split(".")[0]) >= 2

# Each is put back to what it was at start-up, if this torch has it.
_ATTRIBUTES = (
    "backends.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.mkldnn.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.mkldnn.conv.fp32_precision",
    "backends.mkldnn.rnn.fp32_precision",
    "backends.mkldnn.enabled",
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
)
_GETTERS_AND_SETTERS = (
    ("get_default_dtype", "set_default_dtype"),
    ("is_grad_enabled", "set_grad_enabled"),
    ("is_anomaly_enabled", "set_anomaly_enabled"),
    ("backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"),
    ("backends.cuda.flash_sdp_enabled", "backends.cuda.enable_flash_sdp"),
    ("backends.cuda.mem_efficient_sdp_enabled", "backends.cuda.enable_mem_efficient_sdp"),
    ("backends.cuda.cudnn_sdp_enabled", "backends.cuda.enable_cudnn_sdp"),
    ("backends.cuda.math_sdp_enabled", "backends.cuda.enable_math_sdp"),
    ("are_deterministic_algorithms_enabled", "use_deterministic_algorithms")
    if hasattr(torch, "use_deterministic_algorithms")
    else ("is_deterministic", "set_deterministic"),
)


if torch.__version__.startswith("1.13.") and hasattr(torch._C, "_cuda_getDeviceCount"):
    # That release counts no device when CUDA_VISIBLE_DEVICES holds UUIDs.
    torch.cuda.device_count = torch._C._cuda_getDeviceCount

# Importing PyTorch's own test helpers forbids setting a switch outside this context.
_unfrozen = getattr(torch.backends, "__allow_nonbracketed_mutation", contextlib.nullcontext)


def _find(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _present(paths: Iterable[str]) -> Iterable[str]:
    for path in paths:
        # Some releases answer an unknown switch with an AssertionError.
        with contextlib.suppress(AssertionError):
            if _find(path) is not None:
                yield path


def _features(device: str, emulated: str) -> tuple[bool, bool]:
    """Whether the hardware has TF32, and whether it has bfloat16."""
    if not emulated and device == "cpu":
        return False, True
    if not emulated and torch.version.hip:
        return str(getattr(torch.cuda.get_device_properties(0), "gcnArchName", "")).startswith("gfx94"), True
    from_ampere = (int(emulated[2:-1]) if emulated else torch.cuda.get_device_capability(0)[0]) >= 8
    return from_ampere, from_ampere


def allows_tf32(switch: Switch) -> bool:
    backends: Any = torch.backends
    # Once a case has set the newer switches, reading the older ones raises.
    if hasattr(backends.cudnn, "conv"):
        owner = backends.cuda.matmul if switch == "matmul" else getattr(backends.cudnn, switch)
        return bool(owner.fp32_precision == "tf32")
    return bool((backends.cuda.matmul if switch == "matmul" else backends.cudnn).allow_tf32)


def precision_in_force() -> str:
    """On hardware that has TF32."""
    return "tf32" if allows_tf32("matmul") else "tf32conv" if allows_tf32("conv") else "strict"


class Switches:
    """Make it before a suite is imported, since it takes today's settings as torch's own."""

    def __init__(self, device: str, precision: str, threads: int, emulated: str = "") -> None:
        """``emulated`` is the architecture of a GPU that the CPU stands in for."""
        self._device, self._threads, self.emulated = device, threads, emulated
        has_tf32, self.has_bfloat16 = _features(device, emulated)
        if precision == "default":
            precision = precision_in_force() if has_tf32 else "strict"
        self.precision, self.denormals = precision, Denormals()
        self._attributes = [
            (_find(path.rpartition(".")[0]), path.rpartition(".")[2], _find(path))
            for path in _present(_ATTRIBUTES)
        ]
        self._functions = [
            (_find(getter), _find(setter), _find(getter)())
            for getter, setter in _GETTERS_AND_SETTERS
            if _find(getter) is not None
        ]
        torch.set_num_threads(threads)

    def reset(self, seed: int, *, keep_denormals: bool = False) -> None:
        self.denormals.reset(keep=keep_denormals)
        with _unfrozen():
            self._reset_switches()
        seed %= 2**32
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self._device == "cuda":
            torch.cuda.manual_seed_all(seed)

    def _reset_switches(self) -> None:
        if hasattr(torch, "set_float32_matmul_precision"):
            torch.set_float32_matmul_precision("highest")
        for owner, name, value in self._attributes:
            if getattr(owner, name) != value:
                setattr(owner, name, value)
        for getter, setter, value in self._functions:
            if getter() != value:
                setter(value)
        # These two exist in every release. Setting the newer switches instead makes reading them raise.
        torch.backends.cuda.matmul.allow_tf32 = self.precision == "tf32"
        torch.backends.cudnn.allow_tf32 = self.precision != "strict"
        if "torch.utils._device" in sys.modules and hasattr(torch, "set_default_device"):
            torch.set_default_device(None)
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)

    def hardware(self) -> ContextManager[Any]:
        """Inside it, operators do the cell's arithmetic. Enter it after ``reset``."""
        if not self.emulated:
            return contextlib.nullcontext()
        from goldmatrix.worker.devices.emulation import TensorCores

        # The CPU's fused layers would hide their products.
        with _unfrozen():
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        if set_fastpath_enabled := _find("backends.mha.set_fastpath_enabled"):
            set_fastpath_enabled(False)
        return TensorCores(self.emulated).applied()

    def describe(self) -> dict[str, Any]:
        paths = ("backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32", *_present(_ATTRIBUTES))
        return {path.partition(".")[2]: _find(path) for path in paths}
