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

    enter: Any = torch.autocast.__enter__

    def noting(region: Any) -> Any:
        entered = enter(region)
        if dtype := autocast_in_force(region.device):
            seen.add((region.device, str(dtype).removeprefix("torch.")))
        return entered

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.autocast, "__enter__", noting)
        yield
