"""Notices a test's use of autocast, whose float32 outputs have the precision of a narrower dtype."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch


def autocast_in_force(device: str) -> "torch.dtype | None":
    import torch

    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


@contextlib.contextmanager
def noting_autocast(seen: set[tuple[str, str]]) -> Iterator[None]:
    """Adds the device's type and the dtype of each autocast region that is entered."""
    import torch

    # Entering a region calls this last. TorchScript would refuse a patched __enter__.
    increment = torch.autocast_increment_nesting

    def noting() -> int:
        dtypes = {device: autocast_in_force(device) for device in ("cpu", "cuda")}
        seen.update((device, str(dtype).removeprefix("torch.")) for device, dtype in dtypes.items() if dtype)
        return increment()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast_increment_nesting", noting)
        yield


def shows_half_precision(tensor: "torch.Tensor", dtype: "torch.dtype") -> bool:
    """Whether its values or its autograd graph prove that it was computed in ``dtype``."""
    import torch

    if tensor.layout != torch.strided or not tensor.is_floating_point():
        return False
    values = tensor.detach()
    if values.frac().any() and values.to(dtype).to(values.dtype).equal(values):
        return True
    nodes: list[Any] = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        if any(given.dtype == dtype for given in getattr(node, "_input_metadata", ())):
            return True
        earlier = {other for other, _ in node.next_functions if other} - seen
        seen |= earlier
        nodes += earlier
    return False
