"""Other real PyTorch builds, installed once with micromamba and pip."""

import shlex
import sys

from support.servers import cached, call, program


def _conda(folder, *arguments):
    micromamba = program("micromamba", "conda-forge")
    call(
        micromamba, "create", "-y", "-q", "-p", folder, "-c", "conda-forge", "--override-channels", *arguments
    )


def torch_1_7_1():
    def make(folder):
        _conda(folder, "python=3.8", "pip")
        call(
            folder / "bin" / "python",
            "-m",
            "pip",
            "install",
            "--no-cache-dir",
            "torch==1.7.1",
            "numpy==1.19.5",
        )

    return cached("torch-1.7.1", make) / "bin" / "python"


def torch_2_3_0():
    packages = ["python=3.11", "pytorch-cpu=2.3.0", "numpy<2"]
    return cached("torch-2.3.0", lambda folder: _conda(folder, *packages)) / "bin" / "python"


def aarch64():
    """torch 2.9.1 on an emulated Neoverse N1."""
    qemu = program("qemu-aarch64-static", "Debian's qemu-user-static")

    def make(folder):
        _conda(
            folder, "--platform", "linux-aarch64", "python=3.11", "sysroot_linux-aarch64=2.28", "libstdcxx"
        )
        pip = [sys.executable, "-m", "pip", "install", "--target", folder / "site", "--only-binary", ":all:"]
        platforms = [f"--platform={name}_aarch64" for name in ("manylinux_2_28", "manylinux2014")]
        # pip would choose torch's dependencies for this machine, CUDA's among them.
        packages = ["torch==2.9.1", "numpy", "typing-extensions", "sympy", "mpmath", "filelock"]
        call(*pip, *platforms, "--python-version", "3.11", "--no-deps", *packages)
        command = [qemu, "-cpu", "neoverse-n1", "-L", folder / "aarch64-conda-linux-gnu" / "sysroot"]
        command += ["-E", f"PYTHONPATH={folder}/site", "-E", f"LD_LIBRARY_PATH={folder}/lib"]
        script = f'#!/bin/sh\nexec {shlex.join(map(str, [*command, folder / "bin" / "python3.11"]))} "$@"\n'
        (folder / "python").write_text(script)
        (folder / "python").chmod(0o755)

    return cached("aarch64", make) / "python"
