"""The hardware of this machine, found without torch."""

import csv
import functools
import os
import platform
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from goldmatrix.cell import Cell, names_gpu, numbers
from goldmatrix.matrix import first_driver
from goldmatrix.runtimes import usable_cores

# The CPU flags that each of ATen's instruction sets needs.
_FLAGS = {"avx2": {"avx2", "fma"}, "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "fma"}}
_NO_TOOL, _NO_GPU = "nvidia-smi is not installed", "nvidia-smi lists no GPU"
DEVICES = Path("/dev")
_DEVICE_FILES = ("nvidia[0-9]*", "kfd")  # the second is ROCm's


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    driver: str


class Host:
    @functools.cached_property
    def cpus(self) -> list[str]:
        """The values of the ``cpu`` axis that can run here."""
        info = Path("/proc/cpuinfo")
        listed = re.search(r"(?m)^flags\s*:(.*)$", info.read_text()) if info.exists() else None
        flags = set(listed.group(1).split()) if listed else set()
        return ["native", "generic", *(name for name, needed in _FLAGS.items() if needed <= flags)]

    @property
    def cores(self) -> int:
        return usable_cores()

    @property
    def is_x86(self) -> bool:
        return platform.machine().lower() in ("x86_64", "amd64")

    @property
    def gpus(self) -> list[Gpu]:
        """Those that the user or the scheduler left visible."""
        return self._survey[0]

    @property
    def about_gpus(self) -> str:
        return self._survey[1]

    @property
    def sign_of_gpu(self) -> str:
        """What shows that there is a GPU here, even one that can't be used; empty if nothing does."""
        if self.about_gpus not in (_NO_TOOL, _NO_GPU):
            return self.about_gpus
        files = sorted(path for pattern in _DEVICE_FILES for path in DEVICES.glob(pattern))
        return f"{files[0]} exists" if files else ""

    def gpus_for(self, cell: Cell) -> list[Gpu]:
        return [gpu for gpu in self.gpus if cell.needs_gpu and names_gpu(cell.gpu_name, gpu.name)]

    def lacks(self, cell: Cell) -> str:
        """Why this hardware can't run the cell; empty if it can."""
        if cell.cpu and cell.cpu not in self.cpus:
            return f"this CPU has no {cell.cpu}"
        gpus = self.gpus_for(cell)
        if cell.needs_gpu and not gpus:
            return f"no {cell.gpu} here: {self.about_gpus}"
        needed = first_driver(cell.cuda) if cell.cuda else ""
        if gpus and () < numbers(gpus[0].driver) < numbers(needed):
            return f"CUDA {cell.cuda} needs driver {needed} or later, and this machine has {gpus[0].driver}"
        return ""

    @functools.cached_property
    def _survey(self) -> tuple[list[Gpu], str]:
        try:
            table = _nvidia_smi("--query-gpu=uuid,name,driver_version", "--format=csv,noheader")
            present = [
                Gpu(*row) for row in csv.reader(table.splitlines(), skipinitialspace=True) if len(row) == 3
            ]
            visible = _visible(present)
        except FileNotFoundError:
            return [], _NO_TOOL
        except subprocess.CalledProcessError as error:
            return [], f"nvidia-smi failed: {' '.join((error.stdout or error.stderr).split())[:200]}"
        except (OSError, subprocess.TimeoutExpired) as error:
            return [], f"nvidia-smi failed: {error}"
        if not visible:
            return [], "CUDA_VISIBLE_DEVICES hides every GPU" if present else _NO_GPU
        names = ", ".join(dict.fromkeys(gpu.name for gpu in visible))
        return visible, f"this machine has {names}, with driver {visible[0].driver}"


def _nvidia_smi(*arguments: str) -> str:
    command = ["nvidia-smi", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def _visible(present: list[Gpu]) -> list[Gpu]:
    """CUDA's rules for CUDA_VISIBLE_DEVICES: a bad entry ends the list, and a repeated one empties it."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return present
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        if entry.isdecimal():
            found = present[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            found = [replace(gpu, uuid=entry) for gpu in present if entry in _listing_of(gpu)]
        else:
            found = [gpu for gpu in present if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(found) != 1:
            break
        visible += found
    return visible if len(set(visible)) == len(visible) else []


def _listing_of(gpu: Gpu) -> str:
    """The GPU's line from ``nvidia-smi -L``, with the lines of its MIG instances below it."""
    return next((part for part in re.split(r"(?m)^GPU ", _nvidia_smi("-L")) if gpu.uuid in part), "")
