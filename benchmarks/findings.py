"""Runs every built-in suite on real PyTorch releases: what they find, and what they cost.

    python benchmarks/findings.py FOLDER NEWEST_PYTHON [OLDER_PYTHON ...]

The first interpreter records the goldens in FOLDER, unless they are there already.
The exit code is 1 if a release has a bug of the list below that no case fails.
"""

import collections
import json
import re
import subprocess
import sys
import time
from pathlib import Path

SUITES = "ops,models,invariance,distributed,seeding"
FAILING = ("failed", "error", "stale", "known")
# Bugs that were confirmed without goldmatrix: a pattern for the cases of that kind, and the releases.
BUGS = {
    "layer_norm far from zero": (r"ops::layer_norm\[float32.*values=far", "1.7.1"),
    "bicubic to the same size": (r"ops::interpolate_bicubic\[float32,option=same,size=(?!empty)", "1.7.1"),
    "baddbmm with beta 0 keeps NaN": (r"ops::baddbmm\[float32,option=beta0", "1.7.1 1.12.0"),
    "a long bfloat16 sum": (r"ops::sum\[bfloat16", "1.7.1 1.12.0"),
    "conv2d with a channels-last weight": (r"ops::conv2d\[.*weight=channels_last", "1.12.0"),
    "gather with an odd index": (r"ops::gather\[.*index=", "2.3.0"),
    "attention loses a NaN": (r"ops::scaled_dot_product_attention\[.*size=short,values=nan", "2.13.0"),
    "fmod of a huge quotient": (r"ops::fmod\[float32", "1.7.1 1.12.0 2.3.0 2.13.0"),
    "large channels-last batch_norm": (r"large::batch_norm\[float32.*channels_last", "1.12.0 2.3.0 2.13.0"),
}


def goldmatrix(command, python, folder, suites):
    """The cell's results, and the seconds that the whole command took."""
    out, start = folder / f"run-{time.time_ns()}", time.monotonic()
    places = ["--python", python, "--golden", folder / "golden", "--out", out, "--suite", suites]
    subprocess.run([sys.executable, "-m", "goldmatrix", command, *places], stdout=subprocess.DEVNULL)
    seconds = time.monotonic() - start
    (cell,) = json.loads((out / "results.json").read_text())["cells"]
    if not cell["complete"]:
        sys.exit(f"{python}: {cell['reason']}")
    return cell, seconds


def main(folder, pythons):
    if not (folder / "golden").exists():
        _, seconds = goldmatrix("update-golden", pythons[0], folder, SUITES)
        size = sum(path.stat().st_size for path in (folder / "golden").rglob("*.*"))
        print(f"Recording {SUITES}: {seconds:.0f} s, {size / 1e6:.0f} MB")
        print(f"Recording large: {goldmatrix('update-golden', pythons[0], folder, 'large')[1]:.0f} s")
    missed = 0
    for python in pythons:
        cell, seconds = goldmatrix("validate", python, folder, SUITES)
        large, large_seconds = goldmatrix("validate", python, folder, "large")
        release, cases = cell["axes"]["torch"], cell["cases"] + large["cases"]
        failing = [case["id"] for case in cases if case["verdict"] in FAILING]
        print(f"\ntorch {release} on {cell['target']}: {seconds:.0f} s, and {large_seconds:.0f} s for large")
        print(" ", dict(collections.Counter(case["verdict"] for case in cases)))
        print("  failing:", *sorted({re.split(r"::|\[", name)[1] for name in failing}))
        for bug, (pattern, releases) in BUGS.items():
            found = sum(bool(re.match(pattern, name)) for name in failing)
            expected = release in releases.split()
            missed += expected and not found
            if expected or found:
                print(f"  {bug}: {found or 'MISSED'}{'' if expected else ' (not listed for this release)'}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]) if len(sys.argv) > 2 else __doc__)
