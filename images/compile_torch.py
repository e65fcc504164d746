"""Makes the checkout in source/ into a wheel in wheel/, with the tools in requirements/."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

WORK = Path(__file__).parent
TOOLS = WORK / "tools"


def run(*command: object) -> None:
    print("$", *command, flush=True)
    if code := subprocess.run(list(map(str, command)), cwd=WORK / "source").returncode:
        sys.exit(code)


def use_ccache() -> None:
    # With paths relative to this folder, another commit or patch finds what this one compiled.
    settings = {"CCACHE_BASEDIR": str(WORK), "CCACHE_NOHASHDIR": "1", "CCACHE_COMPILERCHECK": "content"}
    settings["CCACHE_MAXSIZE"] = "25G"
    for language in ("C", "CXX", "CUDA"):
        settings[f"CMAKE_{language}_COMPILER_LAUNCHER"] = "ccache"
    # Early releases call nvcc past CMake's launcher.
    if os.environ["USE_CUDA"] == "1" and re.match(r"1\.([789]|10)\b", os.environ["PYTORCH_BUILD_VERSION"]):
        (WORK / "nvcc").symlink_to(str(shutil.which("ccache")))
        settings["CUDA_NVCC_EXECUTABLE"] = str(WORK / "nvcc")
    for name, value in settings.items():
        os.environ.setdefault(name, value)


def spare_downloads() -> None:
    """So that it builds on a machine with no internet."""
    third_party = WORK / "source" / "third_party"
    if not (third_party / "python-six").exists():  # NNPACK would fetch it, and torch passes on only CMAKE_*
        packages = next(TOOLS.glob("lib/*/site-packages"))
        (WORK / "six.cmake").write_text(f'set(PYTHON_SIX_SOURCE_DIR [[{packages}]] CACHE PATH "")\n')
        os.environ.setdefault("CMAKE_PROJECT_INCLUDE", str(WORK / "six.cmake"))
    if os.environ["USE_CUDA"] == "0" or os.environ.get("USE_SYSTEM_NCCL") == "1":
        (third_party / "nccl").mkdir(parents=True, exist_ok=True)  # 2.7 would clone it all the same


python = TOOLS / "bin" / "python3"
os.environ["PATH"] = f"{python.parent}:{os.environ['PATH']}"
os.environ.setdefault("CMAKE_PREFIX_PATH", str(TOOLS))
os.environ.update(PIP_NO_INDEX="1", PIP_NO_CACHE_DIR="1", PIP_DISABLE_PIP_VERSION_CHECK="1")
os.environ.pop("NCCL_VERSION", None)  # of the base image's NCCL, which may have been replaced
use_ccache()
run(sys.executable, "-m", "venv", "--without-pip", TOOLS)
wheels = sorted(WORK.glob("requirements/*.whl"))
run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-compile", *wheels)
spare_downloads()
run(python, "-m", "pip", "wheel", "--verbose", "--no-build-isolation", "--no-deps", "-w", WORK / "wheel", ".")
