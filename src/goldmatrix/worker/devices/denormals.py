"""Whether the CPU flushes denormal numbers to zero, and what made it do so."""

from __future__ import annotations

import os

import numpy as np
import torch

from goldmatrix.worker.cases.decorator import InvariantError

_set_flush_denormal = torch.set_flush_denormal


def are_flushed() -> bool:
    """In this thread."""
    # From its bits, since a conversion might flush it.
    return bool((np.array([1 << 20], np.int32).view(np.float32) * np.float32(2)).view(np.int32)[0] == 0)


class Denormals:
    """Cases get the setting that the stack's users get. Only a case's own change of it is undone."""

    def __init__(self) -> None:
        self.cause = ""  # empty unless the stack flushes them
        self._was_asked = False
        preloaded = os.environ.get("LD_PRELOAD")
        self.note(f"as soon as torch is imported{f' (LD_PRELOAD is {preloaded})' if preloaded else ''}")

    def note(self, cause: str) -> None:
        """Call it after loading code that may have changed the setting."""
        if not self.cause and are_flushed():
            self.cause = cause

    def reset(self, *, keep: bool) -> None:
        """A reference must ``keep`` denormals on any stack."""
        _set_flush_denormal(bool(self.cause) and not keep)
        self._was_asked = False
        torch.set_flush_denormal = self._ask

    def require_unchanged(self) -> None:
        if not (self.cause or self._was_asked) and are_flushed():
            raise InvariantError(
                "it loaded a library that flushes denormal numbers to zero in the whole process, "
                "as one that was linked with -ffast-math or -Ofast does"
            )

    def _ask(self, arg: bool) -> bool:
        self._was_asked = True
        return _set_flush_denormal(arg)
