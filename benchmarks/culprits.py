"""Plants each of ten faults in each layer of a 12-layer transformer, and counts what ``explain`` names.

python benchmarks/culprits.py
"""

import itertools
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from goldmatrix.runners.local.host import Host

SUITE = Path(__file__).parents[1] / "tests" / "support" / "planted_layers.py"
MODULE = runpy.run_path(str(SUITE))
KINDS = [*MODULE["IN_KERNELS"], *MODULE["IN_MODULES"]]
STACK = ["--python", sys.executable, "--suite", SUITE, "--threads", "1"]


def goldmatrix(*arguments, planted=""):
    command, environment = [sys.executable, "-m", "goldmatrix", *arguments], os.environ | {"PLANTED": planted}
    return subprocess.run(command, cwd=FOLDER, env=environment, capture_output=True, text=True)


def is_named(kind, layer):
    planted, run = f"{layer} {kind}", f"{kind}-{layer}"
    failed = goldmatrix("validate", *STACK, "--out", run, planted=planted).returncode == 1
    text = goldmatrix("explain", run, "transformer", planted=planted).stdout
    return failed and re.findall(r"goes wrong\n.*Transformer\.layers\.(\d+)", text) == [str(layer)]


with tempfile.TemporaryDirectory() as FOLDER, ThreadPoolExecutor(Host().cores) as pool:
    goldmatrix("update-golden", *STACK).check_returncode()
    faults = list(itertools.product(KINDS, range(12)))
    outcomes = pool.map(lambda fault: is_named(*fault), faults)
    named = Counter(kind for (kind, _), right in zip(faults, outcomes, strict=True) if right)
for kind in KINDS:
    print(f"{kind:<14} {named[kind]} of 12 layers")
sys.exit(named.total() < len(faults))
