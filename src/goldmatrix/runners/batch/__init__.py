"""Batch systems, which run a cell on a cluster's node."""

import functools
from collections.abc import Sequence

from goldmatrix.runners.batch.scheduler import JobStatus, QueueFullError, Scheduler
from goldmatrix.runners.batch.slurm import Slurm


def open_scheduler(passed: Sequence[str] = ()) -> Scheduler:
    """``passed`` names the secret variables that jobs may have."""
    return Slurm(passed)


@functools.cache
def has_scheduler() -> bool:
    return open_scheduler().is_here()
