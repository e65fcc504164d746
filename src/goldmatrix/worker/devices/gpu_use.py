"""Tells whether a case made the GPU compute anything, without a mode, which would change its kernels."""

from __future__ import annotations

import torch

from goldmatrix.worker.cases.outputs import flatten


class GpuUse:
    """Make it just before the case runs."""

    def __init__(self, device: str) -> None:
        self._device = device
        before = self._allocations()
        torch.empty(1, device=torch.device(device))
        self._accounted = self._allocations()
        self._can_count = self._accounted > before  # not every allocator keeps statistics
        self._inputs: list[torch.Tensor] = []

    def note_input(self, tensor: torch.Tensor) -> None:
        """Copying an input to the GPU is no work."""
        self._inputs.append(tensor)
        if tensor.numel():
            self._accounted += 1

    def was_idle(self, returned: object) -> bool:
        if any(isinstance(value, torch.Tensor) and value.is_cuda for _, value in flatten(returned)):
            return False
        if not self._can_count:
            return not self._inputs
        # An inference tensor has no version, so it may have been changed in place.
        changed = (getattr(tensor, "is_inference", bool)() or tensor._version for tensor in self._inputs)
        return self._allocations() <= self._accounted and not any(changed)

    def _allocations(self) -> int:
        try:
            statistics = torch.cuda.memory_stats_as_nested_dict(torch.device(self._device))
        except RuntimeError:  # a pluggable allocator has none
            return 0
        return int(statistics["allocation"]["all"]["allocated"]) if statistics else 0
