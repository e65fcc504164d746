"""Builds as PyTorch does, but in a second, and records the settings that it was given."""

import json
import os
import subprocess
from pathlib import Path

from setuptools import setup


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


if not Path("torch").exists():  # pip runs this file twice
    Path("torch").mkdir()
    compiler = [os.environ["CMAKE_C_COMPILER_LAUNCHER"], "cc"]
    output_of(*compiler, "-fPIC", "-c", str(Path("versions.c").resolve()), "-o", "versions.o")
    output_of(*compiler, "-shared", "versions.o", "-lcudnn", "-lnccl", "-o", "torch/libversions.so")
    record = {
        "environment": dict(os.environ),
        "commit": output_of("git", "rev-parse", "HEAD").strip(),
        "greeting": Path("greeting.txt").read_text(),
        "submodule": Path("third_party/part/part.txt").read_text(),
        "cache": dict(map(str.split, output_of("ccache", "--print-stats").splitlines())),
    }
    Path("torch/record.json").write_text(json.dumps(record))
    Path("torch/__init__.py").write_text(Path("report.py").read_text())

setup(
    name="torch",
    version=os.environ["PYTORCH_BUILD_VERSION"],
    packages=["torch"],
    package_data={"torch": ["*.so", "*.json"]},
    install_requires=["six"],
)
