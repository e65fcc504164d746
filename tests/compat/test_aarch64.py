import pytest

from support import stacks

pytestmark = [pytest.mark.compat, pytest.mark.slow]


def test_arm_passes_smoke_against_the_shipped_references(workspace):
    (workspace.folder / "matrix.yaml").unlink()
    done = workspace("validate", "--python", stacks.aarch64(), "--suite", "smoke").expect(0)
    assert done.cell["target"] == "aarch64-generic-strict"
    assert set(done.verdicts.values()) == {"new"}
    assert len(done.verdicts) >= 40
    for case in done.cases.values():
        assert (case["evidence"], case["produced"]["reference"]) == (["reference"], None)
