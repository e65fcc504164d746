"""Runs as many GPU cells at once as the machine has GPUs for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import TracebackType

from goldmatrix.core.cell import Cell
from goldmatrix.runners.local.host import Host


class ConcurrentCells:
    """The block ends when all its cells have. Ctrl-C, or an error in one, sets ``stopping`` for the rest."""

    def __init__(self, host: Host, stopping: threading.Event) -> None:
        self._host, self._stopping = host, stopping
        self._pools: dict[str, ThreadPoolExecutor] = {}  # by the type of GPU
        self._started: list[Future[None]] = []

    def __enter__(self) -> "ConcurrentCells":
        return self

    def start(self, cell: Cell, work: Callable[[], None]) -> None:
        """A CPU cell, or any cell on a machine with one GPU, is done when this returns."""
        if not (cell.needs_gpu and len(self._host.gpus) > 1):
            return work()
        if cell.gpu not in self._pools:
            self._pools[cell.gpu] = ThreadPoolExecutor(len(self._host.gpus_for(cell)))
        return self._started.append(self._pools[cell.gpu].submit(self._guarded, work))

    def wait(self) -> None:
        wait(self._started)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            if not self._stopping.is_set():
                work()
        except BaseException:
            self._stopping.set()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self.wait()
        finally:
            self._stopping.set()
            for pool in self._pools.values():
                pool.shutdown()
        # A cell that was only told to stop raises KeyboardInterrupt, which must not hide the cause.
        errors = [found for future in self._started if (found := future.exception())]
        if cause := next((found for found in errors if not isinstance(found, KeyboardInterrupt)), None):
            raise cause
