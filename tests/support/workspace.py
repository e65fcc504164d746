"""A user's project in a temporary folder, and the real command run in it."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
FIXTURES = REPOSITORY / "tests" / "fixtures"

# The runner's python is the tests' own, so that no venv has to be made.
MATRIX = f"""
suites: mine
matrix:
  - {{cpu: native, torch: 2.13.0}}
runners:
  here: {{python: {json.dumps(sys.executable)}}}
"""

PRELUDE = """\
import os, time
import torch
from goldmatrix import case, skip

def planted():
    return float(os.environ.get("PLANTED", 1))

"""

PRODUCT = """
@case
def product(t):
    return {"y": t.randn(16, 64) @ t.randn(64, 8) * planted()}
"""


@dataclass
class Done:
    code: int
    text: str
    folder: Path

    def expect(self, code, *phrases):
        assert self.code == code, self.text
        assert "Traceback" not in self.text
        for phrase in phrases:
            assert phrase in self.text, self.text
        return self

    @property
    def json(self):
        """What --json printed, after the progress."""
        return json.loads(self.text[self.text.index("{\n") :])

    @property
    def results(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads((self.folder / "results.json").read_text(), parse_constant=refuse)

    @property
    def cell(self):
        (only,) = self.results["cells"]
        return only

    @property
    def cases(self):
        """By id, less the suite, and less a bare [float32]."""
        return {c["id"].partition("::")[2].removesuffix("[float32]"): c for c in self.cell["cases"]}

    @property
    def verdicts(self):
        return {name: case["verdict"] for name, case in self.cases.items()}


class Workspace:
    def __init__(self, folder):
        self.folder = folder
        self.command = [sys.executable, "-m", "goldmatrix"]
        self.environment = {"GOLDMATRIX_CACHE": str(folder.parent / "cache")}
        self.write("matrix.yaml", MATRIX)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def suite(self, *parts, name="mine"):
        return self.write(f"suites/{name}.py", PRELUDE + "\n".join(map(textwrap.dedent, parts)))

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [*self.command, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.environment | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, process):
        try:
            text, _ = process.communicate(timeout=900)
        finally:
            process.kill()
        return Done(process.returncode, text, (self.folder / "runs" / "latest").resolve())

    def __call__(self, *arguments, **environment):
        return self.finish(self.start(*arguments, **environment))

    def locks(self):
        golden = self.folder / "golden"
        return {str(path.relative_to(golden)): path.read_text() for path in sorted(golden.glob("*/*.lock"))}

    def entries(self, folder="*-strict", suite="mine"):
        (path,) = (self.folder / "golden").glob(f"{folder}/{suite}.lock")
        return {entry["case"]: entry for entry in map(json.loads, path.read_text().split("\n\n")[1:])}

    def copy_of(self, other):
        shutil.copytree(other.folder, self.folder, dirs_exist_ok=True, symlinks=True)
        return self


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return found


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def with_pytest(workspace):
    tool = Workspace.__new__(Workspace)
    vars(tool).update(
        vars(workspace),
        command=[sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"],
    )
    return tool
