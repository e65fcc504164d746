"""Keeps the kernels that torch.compile builds, for the next run of the same stack."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from pathlib import Path

from goldmatrix.portable.fingerprint import Fingerprint


def keep_compiled_kernels(cache: Path, found: Fingerprint) -> None:
    """Inductor's own key ignores the instruction set, and a torch that was built again in the same place."""
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    files = [*sorted(Path(found.torch_folder).glob("lib/libtorch*")), *([Path(compiler)] if compiler else [])]
    built = [(str(path), path.stat().st_size, path.stat().st_mtime) for path in files if path.exists()]
    key = [found.stack(with_target=True), found.isa, found.cpu, found.python, built]
    folder = cache / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
    if folder.exists():
        os.utime(folder)  # folders that go unused are deleted
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    # Kernels are found by their source. A cached graph could outlive a change to a custom operator.
    for name in ("TORCHINDUCTOR_FX_GRAPH_CACHE", "TORCHINDUCTOR_AUTOGRAD_CACHE"):
        os.environ.setdefault(name, "0")
