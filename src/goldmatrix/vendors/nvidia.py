"""NVIDIA's GPUs: found with nvidia-smi, and given to containers by NVIDIA's Container Toolkit."""

import csv
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace

from goldmatrix.vendors.base import ContainerAccess, Discovery, Gpu


class Nvidia:
    torch_device = "cuda"
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    # NVIDIA's images set this variable to "all".
    container_variables: Mapping[str, str] = {"NVIDIA_VISIBLE_DEVICES": "void"}

    def discover(self) -> Discovery:
        try:
            table = _nvidia_smi("--query-gpu=uuid,name,driver_version", "--format=csv,noheader")
            rows = csv.reader(table.splitlines(), skipinitialspace=True)
            present = [Gpu(self, row[0], row[1], row[2]) for row in rows if len(row) == 3]
            visible = _visible(present, os.environ.get(self.visibility_variable))
        except FileNotFoundError:
            return Discovery([], "nvidia-smi is not installed", False)
        except subprocess.CalledProcessError as error:
            said = " ".join((error.stdout or error.stderr).split())
            return Discovery([], f"nvidia-smi failed: {said[:200]}", True)
        except (OSError, subprocess.TimeoutExpired) as error:
            return Discovery([], f"nvidia-smi failed: {error}", True)
        if not present:
            return Discovery([], "nvidia-smi lists no GPU", False)
        if not visible:
            return Discovery([], f"{self.visibility_variable} hides every GPU", True)
        names = ", ".join(dict.fromkeys(gpu.name for gpu in visible))
        return Discovery(visible, f"this machine has {names}, with driver {visible[0].driver}", True)

    def container_access(self, uuids: Sequence[str]) -> ContainerAccess:
        return ContainerAccess(
            docker_capabilities=["gpu"],
            docker_variables={"NVIDIA_VISIBLE_DEVICES": ",".join(uuids)},
            podman_options=[f"--device=nvidia.com/gpu={uuid}" for uuid in uuids],
            # It binds every GPU, or silently none. CUDA_VISIBLE_DEVICES chooses, and the worker checks.
            apptainer_options=["--nv"],
            requirements={
                "docker": "the NVIDIA Container Toolkit; --runtime venv doesn't",
                "podman": "'nvidia-ctk cdi generate', from 1.15 on",
            },
        )


def _nvidia_smi(*arguments: str) -> str:
    command = ["nvidia-smi", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def _visible(present: list[Gpu], chosen: str | None) -> list[Gpu]:
    """CUDA's rules for CUDA_VISIBLE_DEVICES: a bad entry ends the list, and a repeated one empties it."""
    if chosen is None:
        return present
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        if entry.isdecimal():
            found = present[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            found = [replace(gpu, uuid=entry, is_partition=True) for gpu in present if entry in _listing(gpu)]
        else:
            found = [gpu for gpu in present if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(found) != 1:
            break
        visible += found
    return visible if len(set(visible)) == len(visible) else []


def _listing(gpu: Gpu) -> str:
    """The GPU's line from ``nvidia-smi -L``, with the lines of its MIG instances below it."""
    return next((part for part in re.split(r"(?m)^GPU ", _nvidia_smi("-L")) if gpu.uuid in part), "")
