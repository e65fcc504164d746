"""A case that draws from torch's generator, on a stack that draws other values than the recording did."""

DROPOUT = """
from torch import nn

@case
def noisy(t):
    torch.manual_seed(int(os.environ.get("SEED", 0)))
    layer = t.module(nn.Linear(32, 32), keep_weights=True)
    y = nn.functional.dropout(layer(t.randn(16, 32)), float(os.environ.get("ODDS", 0.25))).tanh()
    return y * float(os.environ.get("EDITED", 1)) * (planted() if t.dtype == torch.float32 else 1)
"""


def test_other_draws_are_judged_by_their_own_reference_and_hide_no_change(workspace):
    workspace.suite(DROPOUT)
    workspace("update-golden").expect(0, "1 added")
    assert workspace("run", PLANTED="1.0000001").expect(0).cases["noisy"]["evidence"] == [
        "golden",
        "reference",
    ]

    case = workspace("run", SEED="1").expect(0).cases["noisy"]
    assert (case["verdict"], case["evidence"]) == ("close", ["reference"])
    assert "other random values" in case["notes"][0]
    workspace("run", SEED="1", PLANTED="1.0001").expect(1, "FAILED")
    # Today's reference shares this change, so only the recorded draws can show it.
    workspace("run", SEED="1", EDITED="1.001").expect(1, "code or data that the case imports has changed")
    workspace("run", SEED="1", ODDS="0.3").expect(3, "with other options than when it was recorded")

    references = workspace.entries("reference")
    workspace("update-golden", SEED="1").expect(0, "1 accepted")
    assert workspace.entries("reference") == references
    assert workspace("run", SEED="1").expect(0).verdicts == {"noisy": "identical"}
    workspace("golden", "verify").expect(0)
