"""Whatever is named runs, or is an error."""

import json
import shlex
import sys

import pytest
import yaml

from support.workspace import PRODUCT

RUNNERS = """
suites: mine
matrix: {{cpu: [generic, native], torch: 2.13.0}}
runners:
  foss: {{via: {via}, cpu: generic, python: {foss}}}
  Intel: {{via: {via}, python: {intel}}}
"""


@pytest.fixture
def wrong_python(workspace):
    script = f'#!/bin/sh\nPLANTED=1.01 exec {shlex.quote(sys.executable)} "$@"\n'
    path = workspace.write("wrong/bin/python", script)
    path.chmod(0o755)
    workspace.suite(PRODUCT.replace("planted()", "(planted() if t.dtype == torch.float32 else 1)"))
    return path


def runners(workspace, foss="python", via="local"):
    pythons = {"foss": json.dumps(str(foss)), "intel": json.dumps(sys.executable)}
    workspace.write("matrix.yaml", RUNNERS.format(via=via, **pythons))


def test_each_python_gets_a_cell(workspace, wrong_python):
    done = workspace("validate", "--python", wrong_python, "--python", sys.executable).expect(1)
    wrong, right = done.results["cells"]
    assert (wrong["id"], wrong["status"], right["status"]) == ("installed-wrong", "failed", "passed")
    assert wrong["rerun"] == ["--python", str(wrong_python)]


def test_a_cell_runs_on_each_runner_that_is_named(workspace, wrong_python):
    runners(workspace, wrong_python)
    done = workspace("run", "--runner", "intel,foss", "--cpu", "generic").expect(1)
    assert {cell["id"]: (cell["runner"], cell["status"]) for cell in done.results["cells"]} == {
        "generic-torch2.13.0+intel": ("Intel", "passed"),
        "generic-torch2.13.0+foss": ("foss", "failed"),
    }
    explained = workspace("explain", done.folder, "product").expect(0, "1.01 times")
    assert "a rerun differs" not in explained.text  # as it would on the other runner


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        (["--runner", "foss,intel"], ["generic+foss", "generic+intel", "native"]),
        ([], ["generic", "native"]),
    ],
)
def test_a_pipeline_expects_the_cells_that_it_has_jobs_for(workspace, options, ids):
    workspace.suite(PRODUCT)
    runners(workspace, via="gitlab")
    text = workspace("pipeline", *options).expect(0).text
    jobs = yaml.safe_load(text[text.index("# Written by") :])
    cells = [name for name, job in jobs.items() if "needs" in job]
    assert [name.replace("-torch2.13.0", "") for name in cells] == ids
    plan = shlex.split(jobs["report"]["script"][1])[1:-2]
    assert [cell["id"] for cell in workspace(*plan).expect(0).json["cells"]] == cells


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("run --golden a --golden b", "--golden: it takes one value"),
        ("run --threads 1 --threads 2", "--threads: it takes one value"),
        ("run --runner foss --cpu generic,native", "no cell of --runner foss matches --cpu native"),
        ("plan --cpu generic,avx2", "matches --cpu avx2"),
        ("plan --cell native-torch2.13.0+foss", "no cell of"),
        ("validate --module PyTorch/2.1,py-torch/2.3", "py-torch/2.3 would replace PyTorch/2.1"),
        ("validate --module GCC/12 --module GCC/13", "GCC/13 would replace GCC/12"),
        ("run --out caf\udce9", "is not UTF-8"),
        ("explain runs/latest product --cell a,b", "explain takes one cell"),
    ],
)
def test_what_would_be_left_out_is_an_error(workspace, command, complaint):
    workspace.suite(PRODUCT)
    runners(workspace)
    workspace(*command.split()).expect(2, complaint)
