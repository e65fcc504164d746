"""Run PyTorch cases across GPUs and stacks, and tell rounding from bugs.

The names in ``__all__`` are the public Python interface.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from goldmatrix.worker.cases.decorator import case, skip

if TYPE_CHECKING:
    from goldmatrix.worker.cases.context import Context

__all__ = ["Context", "__version__", "case", "skip"]
__version__ = "0.2.0.dev0"


def __getattr__(name: str) -> object:
    # Context needs torch, which the controller must never import.
    if name == "Context":
        from goldmatrix.worker.cases.context import Context

        return Context
    raise AttributeError(f"module 'goldmatrix' has no attribute {name!r}")
