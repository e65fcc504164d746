"""run, update-golden and the pytest plugin with a real S3 server, and with stores that fail."""

import pytest

from support import servers
from support.workspace import PRODUCT, with_pytest

TESTS = """
import os
import pytest, torch

GAIN = float(os.environ.get("PLANTED", 1))

@pytest.mark.parametrize("size", [3, 5])
def test_ramp(golden, size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    golden.check({"y": torch.linspace(1, 2, size) * GAIN, "steps": [size]})

class TestModel:
    def test_steps(self, golden):
        golden.check(torch.ones(2))
        golden.check(torch.zeros(2).numpy())
        golden.check(torch.ones(2) * GAIN, "halves", dtype=torch.float16)

def test_broken(golden):
    golden.check(torch.ones(2))
    assert "BROKEN" not in os.environ
"""


@pytest.mark.slow
def test_goldens_are_recorded_under_xdist_and_judged_by_the_policy(workspace, bucket):
    pytest_in = with_pytest(workspace)
    workspace.write("matrix.yaml", f"store: {bucket.url}\nmatrix: {{cpu: native, torch: 2.13.0}}")
    workspace.write("tests/test_model.py", TESTS)
    pytest_in("-k", "ramp").expect(
        1, "2 failed", "it has no golden for ", "'tests/test_model.py::test_ramp[3]' --update-golden"
    )
    pytest_in("-n2", "--update-golden", BROKEN="1").expect(
        1, "5 added, 1 not recorded", "Review and commit golden/"
    )
    names = [
        "TestModel.test_steps",
        "TestModel.test_steps.2",
        "TestModel.test_steps.halves",
        "test_ramp[3]",
        "test_ramp[5]",
    ]
    assert list(workspace.entries(suite="tests.test_model")) == [
        f"tests.test_model::{name}" for name in names
    ]
    assert len(bucket.keys()) == 1
    workspace("golden", "verify").expect(0)

    pytest_in.folder /= "tests"
    pytest_in("-n2", "-k", "not broken", PLANTED="1.000001").expect(0, "3 close", "2 identical")
    pytest_in.folder = workspace.folder
    done = pytest_in("-k", "not broken", PLANTED="1.001")
    done.expect(1, "2 failed, 1 passed", "y: 3 of 3 elements past the limit", "--golden-reason WHY")
    before = workspace.locks()
    pytest_in("-k", "ramp", "--update-golden", PLANTED="1.001").expect(1, "its golden needs --golden-reason")
    assert workspace.locks() == before
    workspace.write("golden/tolerances.yaml", "overrides: {case: 'tests.test_model::test_ramp', rtol: 1e-2}")
    pytest_in("-k", "ramp", PLANTED="1.001").expect(0, "2 close")
    pytest_in("-k", "ramp", "--update-golden", "--golden-reason=gain", PLANTED="2").expect(0, "2 replaced")
    pytest_in("-k", "ramp", "--golden-store=empty", GOLDMATRIX_CACHE="empty").expect(
        1, "UNJUDGED", "2 failed"
    )


def test_a_store_that_refuses_the_upload_leaves_the_locks_alone(workspace, bucket):
    workspace.suite(PRODUCT)
    run = workspace("run").expect(0).folder
    workspace("update-golden", "--from", run, "--store", bucket.url, AWS_SECRET_ACCESS_KEY="x").expect(
        3, "denies"
    )
    assert workspace.locks() == {}


def test_a_store_that_refuses_the_upload_fails_the_session(workspace):
    workspace.write("test_model.py", TESTS)
    done = with_pytest(workspace)("--update-golden", "--golden-store=s3://nowhere", AWS_MAX_ATTEMPTS="1")
    done.expect(1, "4 passed", "Recording failed: can't reach the store")
    assert workspace.locks() == {}


@pytest.mark.parametrize("fault", ["missing", "corrupt", "down", "denied"])
def test_a_store_that_is_needed_and_fails_is_exit_3_and_never_new(workspace, bucket, fault):
    workspace.suite(PRODUCT, "@case\ndef other(t):\n    return t.randn(9).exp()\n")
    workspace("update-golden").expect(0, "2 added")
    store = ["--store", bucket.url] if fault in ("down", "denied") else []
    environment = {"AWS_SECRET_ACCESS_KEY": "wrong", "AWS_MAX_ATTEMPTS": "1", "PLANTED": "1.0000002"}
    if fault == "down":
        environment["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{servers.free_port()}"
    for pack in workspace.folder.glob("golden/packs/*"):
        pack.write_bytes(pack.read_bytes()[:-1] + b"?") if fault == "corrupt" else pack.unlink()
    message = {
        "missing": "has no ",
        "corrupt": "is corrupt",
        "down": "Could not connect",
        "denied": "denies access",
    }
    done = workspace("run", *store, **environment).expect(3, message[fault])
    assert (done.verdicts, done.cell["status"]) == ({"other": "identical"}, "unrun")
    assert [case["id"] for case in done.cell["unjudged"]] == ["mine::product[float32]"]
