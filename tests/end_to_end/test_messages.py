"""What a run tells someone who has only the terminal."""

import shlex
import sys

from goldmatrix.core.results import CellResult, Results
from support.workspace import PRODUCT

SUITE = """
def off_by(t, factor):
    return 1 if t.dtype == torch.float64 else factor

@case
def many(t):
    x = t.randn(40, 30)
    return {**{f"a{n}": x * off_by(t, 1.0001) for n in range(8)}, "z": x * off_by(t, 1.001)}

@case
def ways(t):
    x = t.randn(8, 8)
    return t.alike(plain=x @ x, same=x @ x, fused=x @ x * off_by(t, 1.01))

@case
def forgetful(t):
    x = t.randn(9)
    return {"y": x.exp(), "dx": x.grad}

@case(dtypes=["bfloat16"])
def vague(t):
    return (t.rand(64, low=1, high=2) + 300) - 300
"""


def test_failures_say_what_is_worst_what_kind_it_is_and_what_to_try(workspace):
    workspace.suite(SUITE)
    done = workspace("validate", "--suite", "mine", "--python", sys.executable, "--cpu", "native,generic")
    lines = done.expect(1).text.splitlines()
    first = next(n for n, line in enumerate(lines) if line.startswith("FAILED mine::many"))
    assert lines[first + 1].startswith("  z: 1,200 of 1,200 elements past the limit")
    assert lines[first + 2] == "    a scale: the values are 1.001 times what they should be"
    done.expect(1, "t.alike: 'fused' should give the same values as 'plain', which passed.")
    done.expect(1, "These outputs are None, so they were not compared: dx.\n  mine::forgetful")
    done.expect(1, "For a sharper test, run the case in float32")

    # Cells are shown by the name that was given, and the next command takes that name.
    done.expect(1, f"[2/2] {sys.executable} --cpu generic: ")
    assert "-installed" not in done.text
    assert [cell["id"] for cell in done.results["cells"]] == ["native-installed", "generic-installed"]
    last = [line for line in lines if line.startswith("  Next: goldmatrix ")][-1]
    workspace(*shlex.split(last)[2:]).expect(0, "FAILED mine::ways[float32]  generic")


def test_only_the_ways_of_one_call_are_set_against_each_other(workspace):
    workspace.suite("""
        def pair(t, first, second):
            x, is_reference = t.randn(9), t.dtype == torch.float64
            return t.alike(eager=x * (1 if is_reference else first), fused=x * second)

        @case
        def two_calls(t):
            return {"forward": pair(t, 2, 1), "backward": {**pair(t, 1, 2)}}

        @case
        def both_wrong(t):
            return pair(t, 2, 2)

        @case
        def taken_apart(t):
            ways = pair(t, 2, 2)
            return {"baseline": ways["eager"], "fused": ways["fused"]}
    """)
    notes = {name: case["notes"] for name, case in workspace("run").expect(1).cases.items()}
    same = "should give the same values as"
    assert notes == {
        "two_calls": [f"t.alike: 'backward.fused' {same} 'backward.eager', which passed."],
        "both_wrong": [f"t.alike: 'fused' {same} 'eager', which failed too. They may share the fault."],
        "taken_apart": [],
    }


def test_merged_cells_that_share_a_name_are_shown_by_their_ids(tmp_path, workspace):
    for cell_id in ("installed", "installed-a"):
        Results(cells=[CellResult(id=cell_id, name="a/bin/python", reason="no")]).save(tmp_path / cell_id)
    done = workspace("report", tmp_path / "installed", tmp_path / "installed-a")
    done.expect(3, "NOT RUN installed, installed-a")


def test_an_update_says_to_commit_the_packs_if_they_are_in_the_golden_folder(workspace):
    workspace.suite(PRODUCT)
    workspace("update-golden").expect(0, "Review these locks, and commit them with golden/packs:")
