"""Whether the CPU flushes denormal numbers to zero, and what made it do so."""

import os

import numpy as np
import torch

from goldmatrix.worker.cases.decorator import InvariantError

_set_flush_denormal = torch.set_flush_denormal


def are_flushed() -> bool:
    """Whether this thread flushes them. The test value is built from bits: a conversion could flush it."""
    return bool((np.array([1 << 20], np.int32).view(np.float32) * np.float32(2)).view(np.int32)[0] == 0)


class Denormals:
    """Keeps the stack's own setting, as its users would have it, but undoes a change that a case made."""

    def __init__(self) -> None:
        self.cause = ""  # empty unless the stack flushes them
        self._case_set_it = False
        preloaded = os.environ.get("LD_PRELOAD")
        self.note(f"as soon as torch is imported{f' (LD_PRELOAD is {preloaded})' if preloaded else ''}")

    def note(self, cause: str) -> None:
        """Call it after loading code that may have changed the setting."""
        if not self.cause and are_flushed():
            self.cause = cause

    def reset(self, *, keep: bool) -> None:
        """``keep`` turns flushing off even on a stack that flushes, as a reference needs."""
        _set_flush_denormal(bool(self.cause) and not keep)
        self._case_set_it = False
        torch.set_flush_denormal = self._set_by_case

    def require_unchanged(self) -> None:
        if not (self.cause or self._case_set_it) and are_flushed():
            raise InvariantError(
                "it loaded a library that flushes denormal numbers to zero in the whole process, "
                "as one that was linked with -ffast-math or -Ofast does"
            )

    def _set_by_case(self, arg: bool) -> bool:
        self._case_set_it = True
        return _set_flush_denormal(arg)
