"""Each figure of docs/reference/speed.md, beside its peer in the same run.

pip install pytest-regressions pandas
python benchmarks/speed.py [small|large|start|scale|report|downloads]...

``downloads`` needs minio on PATH, and takes long the first time, since it records the ops suite.
"""

import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import servers
from support.browser import chromium

GOLDMATRIX = [sys.executable, "-m", "goldmatrix"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
RUNNERS = f"runners: {{here: {{python: {json.dumps(sys.executable)}}}}}"
WORK = "(x @ w).tanh()"
SUITE = f"""
from goldmatrix import case

@case(params={{{{"n": range({{cases}})}}}}, reference=None)
def small(t, n):
    x, w = t.randn(8, 16), t.randn(16, 16)
    return {WORK}
"""
BARE = f"""
import torch
for n in range(2000):
    torch.manual_seed(n)
    x, w = torch.randn(8, 16), torch.randn(16, 16)
    {WORK}
"""
REGRESSIONS = f"""
import pytest, torch

@pytest.mark.parametrize("n", range({{cases}}))
def test_small(ndarrays_regression, n):
    torch.default_generator.manual_seed(n)
    x, w = torch.randn(8, 16), torch.randn(16, 16)
    ndarrays_regression.check(dict(y={WORK}.numpy()))
"""
ASSERT_CLOSE = """
import numpy as np, torch
torch.testing.assert_close(*(torch.from_numpy(np.load(name)) for name in ("a.npy", "b.npy")))
"""
CONTROLLER_MEMORY = """
import atexit
from goldmatrix.__main__ import main
atexit.register(lambda: print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024))
main()
"""


def run(command, code=0, **environment):
    """Its wall time, its CPU time with its children's, and its output."""
    before, start = os.times(), time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    wall, after = time.perf_counter() - start, os.times()
    assert code in (None, done.returncode), done.stdout[-2000:] + done.stderr[-2000:]
    return wall, sum(after[2:4]) - sum(before[2:4]), done.stdout


def medians(*commands, rounds=5, code=0):
    """Of wall and CPU time. The commands take turns, so that a busy moment costs them alike."""
    samples = [[run(command, code)[:2] for command in commands] for _ in range(rounds)]
    return [[statistics.median(s[i][j] for s in samples) for j in (0, 1)] for i in range(len(commands))]


def row(work, ours, peer, unit, bar):
    print(f"| {work} | {ours:.3g} {unit} | {peer:.3g} {unit} | {ours / peer:.3g} | {bar} |", flush=True)


def project(suite, cells=1, **environment):
    """Returns the command that runs it, once it is recorded."""
    folder = Path(tempfile.mkdtemp(dir="."))
    (folder / "mine.py").write_text(textwrap.dedent(suite))
    block = f"{{cpu: native, torch: 2.13.0, threads: {list(range(2, 2 + cells))}}}"
    (folder / "matrix.yaml").write_text(f"suites: mine.py\nmatrix: {block}\n{RUNNERS}")
    run([*GOLDMATRIX, "update-golden", "--matrix", folder / "matrix.yaml"], **environment)
    return [*GOLDMATRIX, "run", "--matrix", folder / "matrix.yaml"]


def small():
    commands = [project(SUITE.format(cases=cases)) for cases in (2000, 1)]
    for cases in (2000, 1):
        Path(f"test_{cases}.py").write_text(REGRESSIONS.format(cases=cases))
        commands.append([*PYTEST, "-p", "no:goldmatrix", f"test_{cases}.py"])
        run([*commands[-1], "--regen-all"], None)
    many, one, peer_many, peer_one, bare = medians(*commands, [sys.executable, "-c", BARE])
    ours, peer = ((a[1] - b[1]) / 1.999 for a, b in ((many, one), (peer_many, peer_one)))
    row("CPU time for each of 2,000 small cases; pytest-regressions", ours, peer, "ms", 0.5)
    row("a warm cell of them, whole command; a bare script", many[0], bare[0], "s", 1.3)


def large():
    import numpy as np

    generator = np.random.default_rng(0)
    values = generator.standard_normal(1 << 26, np.float32)
    np.save("a.npy", values)
    values *= 1 + np.float32(1e-7) * generator.standard_normal(len(values), np.float32)
    values[generator.choice(len(values), 672, replace=False)] += 0.01
    np.save("b.npy", values)
    commands = [*GOLDMATRIX, "compare", "a.npy", "b.npy"], [sys.executable, "-c", ASSERT_CLOSE]
    assert "672 of 67,108,864 elements past the limit" in run(commands[0], 1)[2]
    ours, peer = medians(*commands, code=1)
    work = "`compare` of two 256 MiB files with 672 wrong elements; a script with assert_close"
    row(work, ours[0], peer[0], "s", 0.2)
    # GNU time, since a child of this process would start with this one's peak memory.
    timed = (["time", "--quiet", "--format=%M", "--output=/dev/stdout", *command] for command in commands)
    row("their peak memory", *(int(run(c, 1)[2].split()[-1]) / 1024 for c in timed), "MiB", "")


def plan(cells):
    versions = [f"2.29.{patch}" for patch in range(cells // 10)]
    block = {"gpu": ["a100", "a30", "a40", "l4", "h100"], "torch": "2.13.0", "cuda": "12.6", "nccl": versions}
    Path(f"{cells}.yaml").write_text(json.dumps({"matrix": block | {"precision": ["strict", "tf32"]}}))
    command = [*GOLDMATRIX, "plan", "--matrix", f"{cells}.yaml"]
    assert f"{cells:,} cells" in run(command)[2]
    return command


def start():
    many, fewer, helped, python = (
        m[0] for m in medians(plan(10_000), plan(1000), [*GOLDMATRIX, "--help"], [sys.executable, "-c", ""])
    )
    row("`plan` of 10,000 cells; of 1,000", many, fewer, "s", "2 s; 11")
    row("`--help`; Python's own start", helped, python, "s", "0.3 s")


def scale():
    pairs = {
        "20,000 cases; 2,000": [project(SUITE.format(cases=cases)) for cases in (20_000, 2000)],
        "10 cells; one": [project(SUITE.format(cases=100), cells) for cells in (10, 1)],
    }
    for name, commands in pairs.items():
        row(name, *(m[0] for m in medians(*commands, rounds=3)), "s", 11)
    suite = """
        import os, torch
        from goldmatrix import case

        @case(reference=None)
        def large(t):
            return torch.arange({}.) * float(os.environ["GAIN"])
        """
    commands = [project(suite.format(size), GAIN="1e-6") for size in (1 << 26, (1 << 26) // 10)]
    runs = [run([sys.executable, "-c", CONTROLLER_MEMORY, *c[3:]], 1, GAIN="1.1e-6") for c in commands]
    row("a failing output of 256 MiB; of a tenth", *(r[0] for r in runs), "s", 11)
    row("the controller's memory for them", *(float(r[2].split()[-1]) for r in runs), "MiB", "about 1")


def report():
    from goldmatrix.core.results import CaseResult, CellResult, Results
    from goldmatrix.report.html import as_html

    def timed(page, action):
        start = time.perf_counter()
        action()
        page.evaluate("new Promise(requestAnimationFrame)")
        return time.perf_counter() - start

    samples = []
    with chromium() as browser:
        for count in (10_000, 1000):
            cases = [
                CaseResult(id=f"ops::f{n}", verdict="close" if n % 50 else "failed", margin=n)
                for n in range(count)
            ]
            cells = [CellResult(id=f"cell{n}", axes={"gpu": f"g{n}"}, cases=cases) for n in range(10)]
            (path := Path("report.html").absolute()).write_text(as_html(Results(cells=cells), "run"))
            page = browser.new_page()
            opening = timed(page, functools.partial(page.goto, path.as_uri()))
            page.keyboard.press("/")
            samples.append(
                [opening, max(timed(page, functools.partial(page.keyboard.press, key)) for key in "ops::f1")]
            )
    for name, pair in zip(
        ("opening report.html", "its slowest keystroke"), zip(*samples, strict=True), strict=True
    ):
        row(f"{name}, with 100,000 results; 10,000", *pair, "s", 11)


def downloads():
    stack = ["--python", sys.executable, "--suite", "ops"]
    recorded = servers.cached(
        "benchmark-ops", lambda folder: run([*GOLDMATRIX, "update-golden", *stack, "--golden", folder], None)
    )
    shutil.copytree(recorded, "golden", ignore=shutil.ignore_patterns("packs"))
    whole = sum(path.stat().st_size for path in (recorded / "packs").iterdir()) / 1e6
    with servers.minio(Path.cwd()) as minio:
        os.environ |= minio.environment | {"AWS_EC2_METADATA_DISABLED": "true"}
        store = ["--store", minio.new_bucket().url]
        run([*GOLDMATRIX, "golden", "import", recorded, *store])

        def downloaded(*options):
            """In megabytes. It logs the verdicts."""
            shutil.rmtree(os.environ["GOLDMATRIX_CACHE"], ignore_errors=True)
            run([*GOLDMATRIX, "run", *stack, *store, *options], None)
            results = json.loads(Path("runs/latest/results.json").read_text())
            print(Counter(case["verdict"] for case in results["cells"][0]["cases"]), file=sys.stderr)
            return results["downloaded_bytes"] / 1e6

        row(
            "downloaded for `ops` cases that are all identical; its packs",
            downloaded("-k", "::add["),
            whole,
            "MB",
            0,
        )
        # The case that costs most: each of its packs is as large as any.
        lock, references = (
            next(Path("golden").glob(f"{name}/ops.lock")) for name in ("*-strict", "reference")
        )
        sizes = {path.stem: path.stat().st_size for path in (recorded / "packs").iterdir()}
        lines = [
            {e["case"]: e for e in map(json.loads, p.read_text().split("\n\n")[1:])}
            for p in (lock, references)
        ]

        def cost(case):
            reference = lines[1][case]
            stored = [
                lines[0][case]["tensors"],
                reference["tensors"],
                *reference.get("envelopes", {}).values(),
            ]
            return sum(sizes[pack] for pack in {item["pack"] for item in stored})

        case = max(lines[0], key=cost)
        # Its golden no longer counts as checked, so it is judged as if its bits differed.
        entry = json.dumps(lines[0].pop(case) | {"reference": "0" * 32})
        lock.write_text(
            "\n".join([lock.read_text().partition("\n")[0], entry, *map(json.dumps, lines[0].values())])
        )
        row(
            "all of `ops`, with its known issues, when the costliest case differs",
            downloaded(),
            whole,
            "MB",
            0.1,
        )


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["GOLDMATRIX_CACHE"] = f"{scratch}/cache"
    print("| work; peer | goldmatrix | peer | ratio | aim |\n|---|---|---|---|---|")
    for part in (small, large, start, scale, report, downloads):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
