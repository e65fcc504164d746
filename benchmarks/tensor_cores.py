"""Sets emulate.dot against recordings from real GPUs, beside plain float32 sums of the same operands.

    python benchmarks/tensor_cores.py FOLDER

FOLDER holds <GPU>_<format>.npz files with a, b, c and the GPU's d. The exit code is 1 if any row differs.
"""

import sys
from pathlib import Path

import numpy as np

from goldmatrix import emulate


def same_bits(found, recorded):
    return int((found.view(np.uint32) == recorded.view(np.uint32)).sum())


def main(folder):
    rows = matched = 0
    print(f"{'recording':12}{'rows':>8}{'emulated':>10}{'float32':>9}")
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as file:
            a, b, c, d = (file[name] for name in "abcd")
        emulated = same_bits(emulate.dot(a, b, c, *path.stem.split("_")), d)
        print(f"{path.stem:12}{len(d):8,}{emulated:10,}{same_bits(sum((a * b).T, c), d):9,}")
        rows, matched = rows + len(d), matched + emulated
    print(f"{matched:,} of {rows:,} rows match bit for bit")
    return 0 if 0 < matched == rows else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
