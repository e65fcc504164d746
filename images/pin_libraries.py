"""Installs the cell's cuDNN and NCCL from apt, in a stage of source.Dockerfile, or stops the build."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

RECIPE = Path("/opt/recipe")


def numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version.partition("-")[0])]


def matches(wanted: str, version: str) -> bool:
    return numbers(version)[: len(numbers(wanted))] == numbers(wanted)


def packages_of(library: str, version: str, cuda: str) -> list[str]:
    """The one that holds the library, and then those that hold its headers."""
    major, for_cuda = numbers(version)[0], f"cuda-{numbers(cuda)[0]}"
    if library == "nccl":
        return [f"libnccl{major}", "libnccl-dev"]
    if major < 9:
        return [f"libcudnn{major}", f"libcudnn{major}-dev"]
    return [f"libcudnn{major}{part}-{for_cuda}" for part in ("", "-dev", "-headers")]


def best(versions: list[str], wanted: str, cuda: str) -> str:
    """NVIDIA builds a release for few CUDA versions. One for another of the same major version serves."""

    def built_for(version: str) -> list[int]:
        return numbers(version.partition("+cuda")[2] or cuda)[:2]

    own = numbers(cuda)[:2]
    fitting = [v for v in versions if matches(wanted, v) and built_for(v)[0] == own[0]]
    return max(fitting, key=lambda v: (numbers(v), built_for(v) <= own, built_for(v)), default="")


def output_of(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True).stdout


def installed(package: str) -> str:
    return output_of("dpkg-query", "-W", "-f", "${Status} ${Version}", package).partition("ok installed ")[2]


def offered(package: str) -> list[str]:
    return [line.split("|")[1].strip() for line in output_of("apt-cache", "madison", package).splitlines()]


def pin(library: str, wanted: str, cuda: str, with_headers: bool) -> None:
    runtime, *headers = packages_of(library, wanted, cuda)
    has_it = best([installed(runtime)], wanted, cuda)
    if has_it and (not with_headers or installed(headers[0]) == has_it):
        return
    shutil.copy(RECIPE / "apt" / "goldmatrix.list", "/etc/apt/sources.list.d")
    subprocess.run(["apt-get", "update"])
    version = has_it or best(offered(runtime), wanted, cuda)
    if not version:
        others = ", ".join(dict.fromkeys(offered(runtime))) or "none"
        sys.exit(
            f"apt has no {runtime} {wanted} for CUDA {cuda}. Add its repository to images.apt. "
            f"It has: {others}"
        )
    # Headers that the base holds must move with their library. Early cuDNN 9 has no package for them alone.
    moving = [name for name in headers if with_headers or installed(name)]
    moving = [name for name in moving if name == headers[0] or version in offered(name)]
    options = ["-y", "--no-install-recommends", "--allow-downgrades", "--allow-change-held-packages"]
    if subprocess.run(
        ["apt-get", "install", *options, *(f"{p}={version}" for p in [runtime, *moving])]
    ).returncode:
        sys.exit(f"apt can't install {runtime} {version}.")
    shutil.rmtree("/var/lib/apt/lists", ignore_errors=True)


def main(stage: str) -> None:
    pins = json.loads((RECIPE / "pins.json").read_text())
    cuda, in_base = pins["cuda"], os.environ.get("CUDA_VERSION", "")
    if cuda and in_base and not (matches(cuda, in_base) or matches(in_base, cuda)):
        sys.exit(f"The base image has CUDA {in_base}, not {cuda}. Change images.source_base.")
    os.environ["DEBIAN_FRONTEND"] = "noninteractive"
    for library in ("cudnn", "nccl"):
        if pins[library]:
            pin(library, pins[library], cuda, with_headers=stage == "toolchain")
    # Without it, torch would be built without cuDNN, and say so only in passing.
    if cuda and not pins["cudnn"] and not any(Path("/usr").glob("**/include/**/cudnn.h")):
        sys.exit("The base image has no cuDNN. Add 'cudnn:' to this block of the matrix.")


if __name__ == "__main__":
    main(sys.argv[1])
