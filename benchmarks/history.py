"""The size of a history of nightly runs, and the time to query it. The runs are generated.

    python benchmarks/history.py [NIGHTS...]

Each night has 64 cells of 25,000 cases. It is a hard case: every margin differs from night to night, the
suite is edited each week, and each cell has skipped cases, 20 flaky ones and 10 that break.
The peer reads the same files with pyarrow, and does nothing with them.
"""

import datetime
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from goldmatrix.history.storage import History
from goldmatrix.history.summary import CaseList, Entry, Run, Summary
from goldmatrix.store import open_files

CELLS, CASES, NODES, FLAKY, BROKEN = 64, 25_000, 16, 20, 10
BAD_NODE, ON_BAD_NODE, CREEPING = "node07", 100, 101
REASON = "y: {} of 10,240 elements past the limit; worst at [1, 3]: {:.5f}, golden 0.41660, limit 2e-06"
PEER = """
import sys, pathlib, pyarrow.parquet as pq
for path in pathlib.Path(sys.argv[1]).rglob("*.parquet"):
    pq.ParquetFile(path).read(use_threads=False)
"""
NEWS = """
import sys, pathlib
from goldmatrix.history.findings import news_of
from goldmatrix.history.storage import History
from goldmatrix.history.order import by_architecture, in_order
from goldmatrix.store import open_files
news_of(by_architecture(in_order(History(open_files(sys.argv[1], pathlib.Path())).read()[0])))
"""


def generate(folder, nights):
    random, history = np.random.default_rng(0), History(open_files(str(folder), Path()))
    words = random.integers(0, 12, (CASES + nights, 3))
    names = [
        f"ops::operator{n // 60}[float32,option={a},size={b},values={c},n={n}]"
        for n, (a, b, c) in enumerate(words)
    ]
    usual = random.beta(2, 8, (CELLS, CASES)) * 0.9
    letters = np.where(random.random((CELLS, CASES)) < 0.05, ord("-"), ord(".")).astype(np.uint8)
    letters[:, :200] = ord(".")
    breaks = random.integers(1, nights, (CELLS, BROKEN))
    for night in range(nights):
        if night % 7 == 0:
            cases = CaseList([*names[: CASES - 1], names[CASES + night]])
        started = (
            datetime.datetime(2026, 1, 1, 2, tzinfo=datetime.UTC) + datetime.timedelta(night)
        ).isoformat()
        run, entries = Run(f"{night:012x}", started, started, f"/runs/{night}", f"{night // 3:040x}"), []
        margins = np.minimum(usual * random.uniform(0.8, 1.2, usual.shape), 1)
        margins[:, CREEPING] = 0.2 + 0.7 * night / nights
        for cell in range(CELLS):
            node, own = f"node{random.integers(NODES):02}", letters[cell].copy()
            own[:FLAKY][random.random(FLAKY) < 0.1] = ord("F")
            own[FLAKY : FLAKY + BROKEN][breaks[cell] <= night] = ord("F")
            own[ON_BAD_NODE] = ord("F" if node == BAD_NODE else ".")
            margins[cell, own == ord("F")], margins[cell, own == ord("-")] = 40, np.nan
            stack = {"torch": "2.13.0", "driver": f"{550 + night // 90}.54", "commit": run.commit[-12:]}
            stack |= {f"library{n}": f"12.{n}.{cell}" for n in range(15)}
            reason = REASON
            reasons = {
                cases.ids[i]: reason.format(i, random.random()) for i in np.flatnonzero(own == ord("F"))
            }
            entries.append(Entry(run, f"cell{cell}", node, stack, True, cases, own.tobytes(), reasons))
        history.add(Summary(run, entries, margins.round(2).astype(np.float32).ravel))
        history.send()


def measured(*command):
    """Returns the seconds, the peak memory in MB, and the output."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.monotonic() - start, usage.ru_maxrss / 1e3, output


def main():
    for nights in map(int, sys.argv[1:] or [37, 365]):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["GOLDMATRIX_CACHE"] = f"{scratch}/cache"
            folder, page = Path(scratch, "history"), Path(scratch, "history.html")
            generate(folder, nights)
            sizes = {
                part.name: sum(path.stat().st_size for path in part.iterdir()) for part in folder.iterdir()
            }
            parts = ", ".join(f"{name} {size / 1e6:.1f}" for name, size in sorted(sizes.items()))
            print(f"{nights} nights: {sum(sizes.values()) / 1e6:.0f} MB ({parts})")
            peer, _, _ = measured("-c", PEER, folder)
            query = measured("-m", "goldmatrix", "history", "--history", folder, "--json", "--html", page)
            for name, (seconds, memory, _) in {
                "history": query,
                "a run's news": measured("-c", NEWS, folder),
            }.items():
                print(f"  {name}: {seconds:.1f} s, {seconds / peer:.1f} × {peer:.1f} s; {memory:.0f} MB")
            found = json.loads(query[2])
            failing, flaky = (
                [case for own in found[kind] for case in own["cases"]] for kind in ("failing", "flaky")
            )
            for kind, named, planted in [
                ("failing", failing, range(FLAKY, FLAKY + BROKEN)),
                ("flaky", flaky, range(FLAKY)),
                ("creeping", [creep["case"] for creep in found["creeping"]], [CREEPING]),
            ]:
                right = sum(int(case.rpartition("=")[2][:-1]) in planted for case in named)
                print(f"  {kind}: {right} of {CELLS * len(planted)}, and {len(named) - right} others")
            print("  bad nodes:", *(node["node"] for node in found["bad_nodes"]))


if __name__ == "__main__":
    main()
