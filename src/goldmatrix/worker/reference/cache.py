"""Keeps measured envelopes between runs.

The key is what the case really computes: each operator of a float64 run, with its shapes, its options and a
checksum of its results. So it covers imported code, data files and variables, which no list of files could.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import torch

from goldmatrix.portable import tensors
from goldmatrix.portable.envelope import Envelope


class EnvelopeCache:
    """A cache that is damaged, full or read-only only costs time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> Envelope | None:
        path = self._path(key)
        try:
            found, metadata = tensors.read(path)
            os.utime(path)  # the least recently used are deleted first
        except (OSError, ValueError):
            return None
        return Envelope.from_tensors(found) if metadata == {"digest": tensors.digest(found)} else None

    def put(self, key: str, envelope: Envelope) -> None:
        path, content = self._path(key), envelope.to_tensors()
        partial = path.with_suffix(f".{os.urandom(8).hex()}")
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            with partial.open("wb") as file:
                tensors.write(file, content, {"digest": tensors.digest(content)})
            partial.replace(path)

    def _path(self, key: str) -> Path:
        return tensors.path_in(self._folder, hashlib.sha256(f"{_own_code()} {key}".encode()).hexdigest()[:32])


@functools.lru_cache(maxsize=None)
def _own_code() -> str:
    """The digest of the code that measures envelopes."""
    package, sha = Path(__file__).parents[2], hashlib.sha256(torch.__version__.encode())
    for path in sorted([*package.glob("worker/**/*.py"), *package.glob("portable/*.py")]):
        sha.update(path.read_bytes())
    return sha.hexdigest()
