"""The part of goldmatrix's cache that workers write: measured envelopes, and compiled kernels."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from goldmatrix.core.files import cache_folder
from goldmatrix.runtimes import Runtime, short_digest

ENVELOPES_FOLDER, COMPILED_FOLDER = "envelopes", "compiled"
_MOST_ENVELOPE_BYTES = 4 << 30
_UNUSED_SECONDS = 30 * 24 * 3600


def cache_of(runtime: Runtime) -> Path | None:
    """Each runtime has its own, so that no container can write code that another stack loads.

    It is None if the cache is read-only, as a home folder may be on a cluster's nodes.
    """
    folder = cache_folder() / "workers" / short_digest(runtime.name)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def trim() -> None:
    """Deletes what has gone unused, and the least recently used envelopes that are past the limit."""
    workers, oldest, total = cache_folder() / "workers", time.time() - _UNUSED_SECONDS, 0
    with contextlib.suppress(OSError):  # another run may be doing the same
        for folder in workers.glob(f"*/{COMPILED_FOLDER}/*"):
            if folder.stat().st_mtime < oldest:
                shutil.rmtree(folder)
        files = [(path.stat(), path) for path in workers.glob(f"*/{ENVELOPES_FOLDER}/*")]
        for found, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total += found.st_size
            if total > _MOST_ENVELOPE_BYTES or found.st_mtime < oldest:
                path.unlink()
