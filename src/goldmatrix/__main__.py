"""The entry point of the ``goldmatrix`` command."""

import atexit
import gc
import os
import sys
from pathlib import Path


def main() -> None:
    # A loaded PyTorch module puts its NumPy on PYTHONPATH, perhaps for another Python. Only workers need it.
    foreign = {
        str(Path(part).absolute()) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part
    }
    if str(Path(__file__).parents[1]) not in foreign:
        sys.path.sort(key=lambda folder: folder in foreign)
    # Imports and results make many objects and few cycles. Collecting less often saves a tenth of the time.
    gc.set_threshold(200_000, 20, 20)
    atexit.register(gc.freeze)
    from goldmatrix import cli

    cli.main()


if __name__ == "__main__":
    main()
