"""The hardware that a case runs on. Each kind is a module with a subclass of ``Device``."""

from __future__ import annotations

from goldmatrix.worker.devices.base import Device
from goldmatrix.worker.devices.cpu import Cpu
from goldmatrix.worker.devices.cuda import Cuda

# By torch's name for the type, the preferred kind first.
KINDS: dict[str, type[Device]] = {kind.type: kind for kind in (Cuda, Cpu)}


def open_device(name: str, emulated: str = "") -> Device:
    """``name`` is a key of KINDS, or "best". ``emulated`` is the architecture of a GPU to emulate."""
    if emulated:
        from goldmatrix.worker.devices.emulated import EmulatedGpu  # needs torch 2.0

        return EmulatedGpu(emulated)
    return next(kind for kind in KINDS.values() if kind.is_available())() if name == "best" else KINDS[name]()
