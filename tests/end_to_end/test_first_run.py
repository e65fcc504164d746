"""What a run with nothing stored leaves out, and what the cache keeps."""

import sys

COUNTED = """
import helper

@case
def layer(t):
    with open("calls", "a") as calls:
        calls.write("x")
    y = helper.layer(t.randn(32, 64), t.randn(64, 64, std=0.125))
    return y * (planted() if t.dtype == torch.float32 else 1)
"""
HELPER = """
import torch

def layer(x, w):
    return torch.nn.functional.layer_norm((x @ w + {offset}) - {offset}, [64])
"""


def calls(workspace):
    path = workspace.folder / "calls"
    count = len(path.read_text())
    path.unlink()
    return count


def test_envelopes_are_measured_only_when_needed_and_only_once(workspace):
    workspace.suite(COUNTED)
    workspace.write("suites/helper.py", HELPER.format(offset=0))
    assert "at most" in workspace("run").expect(0).cases["layer"]["reason"]
    assert calls(workspace) <= 5

    workspace("update-golden", "--from", "runs/latest", "--dry-run").expect(0, "1 added")
    assert calls(workspace) > 16
    done = workspace("run", PLANTED="1.0001").expect(1, "failed mine::layer")
    assert calls(workspace) <= 7
    assert done.text.index("failed mine::layer") < done.text.index("1 failed in")

    # Imported code now loses more digits, though its float64 result is the same.
    workspace.write("suites/helper.py", HELPER.format(offset=4096))
    assert workspace("update-golden").expect(0).cases["layer"]["sensitivity"] > 1e-4
    assert calls(workspace) > 16


def test_a_damaged_cache_is_measured_again(workspace):
    workspace.suite(COUNTED)
    workspace.write("suites/helper.py", HELPER.format(offset=0))
    first = workspace("run", "--for-recording").expect(0).cases["layer"]["produced"]
    (kept,) = workspace.folder.parent.glob("cache/workers/*/envelopes/*")
    kept.write_bytes(kept.read_bytes()[:-4096] + b"\x7e" * 4096)
    assert workspace("run", "--for-recording").expect(0).cases["layer"]["produced"] == first


def test_a_run_is_not_recorded_after_its_case_was_edited(workspace):
    workspace.suite(COUNTED)
    workspace.write("suites/helper.py", HELPER.format(offset=0))
    workspace("run").expect(0)
    workspace.suite(COUNTED.replace('"x"', '"y"'))
    workspace("update-golden", "--from", "runs/latest").expect(3, "was edited", "--for-recording")
    assert workspace.locks() == {}


def test_compare_tells_other_rounding_from_noisier_code_without_whole_envelopes(workspace):
    workspace.suite(COUNTED)
    workspace.write("suites/helper.py", HELPER.format(offset=0))
    workspace("run", "--out", "a").expect(0)
    workspace("run", "--out", "b", PLANTED="1.0000003").expect(0)
    workspace("compare", "a", "b").expect(0, "1 close")
    workspace.write("suites/helper.py", HELPER.format(offset=4096))
    workspace("run", "--out", "c").expect(0)
    for pair in (("a", "c"), ("c", "a")):
        workspace("compare", *pair).expect(1)


def test_compiled_kernels_are_kept_for_each_stack(workspace):
    workspace.suite("""
        @case(reference=None)
        def kept(t):
            folder = os.environ["TORCHINDUCTOR_CACHE_DIR"]
            t.figure("was there", os.path.exists(folder))
            os.makedirs(folder, exist_ok=True)
            return t.randn(2)
        """)
    stack = ["run", "--python", sys.executable, "--cpu"]
    runs = (workspace(*stack, cpu).cases["kept"] for cpu in ("native", "generic", "native"))
    assert [case["figures"]["was there"] for case in runs] == [0, 0, 1]
