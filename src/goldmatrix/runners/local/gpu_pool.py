"""Lends this machine's GPUs, each to one cell at a time."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from goldmatrix.vendors import Gpu


class GpuPool:
    def __init__(self, stopping: threading.Event) -> None:
        self._lent: set[Gpu] = set()
        self._changed, self._stopping = threading.Condition(), stopping

    @contextlib.contextmanager
    def lend(self, fitting: Sequence[Gpu], count: int) -> Iterator[list[Gpu]]:
        """A cell gets all its GPUs at once or none, so two cells can't wait for each other."""
        with self._changed:
            while len(free := [gpu for gpu in fitting if gpu not in self._lent]) < count:
                self._changed.wait(0.1)
                if self._stopping.is_set():
                    raise KeyboardInterrupt
            self._lent.update(taken := free[:count])
        try:
            yield taken
        finally:
            with self._changed:
                self._lent.difference_update(taken)
                self._changed.notify_all()
