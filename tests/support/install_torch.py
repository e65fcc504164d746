"""Installs the CPU build of torch for the tests, the way goldmatrix gets it for a cell."""

import platform
import sys
from pathlib import Path

from goldmatrix.core.cell import Wheel
from goldmatrix.core.errors import UnavailableError
from goldmatrix.runtimes import Packages

try:
    pip, log = [sys.executable, "-m", "pip", "install"], Path(sys.prefix, "torch.log")
    Packages(Wheel("2.13.0", "cpu")).fetch(pip, platform.system(), platform.machine(), log)
except UnavailableError as error:
    sys.exit(str(error))
