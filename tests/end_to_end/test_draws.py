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

    # On the stack that recorded it, other values can only come from other code.
    workspace("run", SEED="1").expect(1, "FAILED")

    def elsewhere(*arguments, **variables):
        return workspace(*arguments, "--threads", "1", **{"SEED": "1"} | variables)

    case = elsewhere("run").expect(0).cases["noisy"]
    assert (case["verdict"], case["evidence"]) == ("close", ["reference"])
    assert "other random values" in case["notes"][0]
    elsewhere("run", PLANTED="1.0001").expect(1, "FAILED")
    # Today's reference shares this change, so only the recorded draws can show it.
    elsewhere("run", EDITED="1.001").expect(1, "code or data that the case imports has changed")
    elsewhere("run", ODDS="0.3").expect(3, "with other options than when it was recorded")

    references = workspace.entries("reference")
    elsewhere("update-golden").expect(0, "1 accepted")
    assert workspace.entries("reference") == references
    elsewhere("update-golden", "--new-reference", "--reason", "another seed", SEED="2").expect(0)
    assert elsewhere("run", SEED="2").expect(0).verdicts == {"noisy": "identical"}
    workspace("golden", "verify").expect(0)


def test_other_draws_excuse_neither_other_odds_nor_noisier_code(workspace):
    workspace.suite("""
        def is_changed():
            torch.manual_seed(int(planted()))
            return planted() != 1

        @case
        def sampled(t):
            odds = t.rand(64)
            return odds.exp() * torch.bernoulli(1 - odds if is_changed() else odds)

        @case
        def variance(t):
            cancels, x = is_changed(), torch.nn.functional.dropout(t.randn(512), 0.1) + 100
            return (x * x).mean() - x.mean() ** 2 if cancels else (x - x.mean()).square().mean()
        """)
    workspace("update-golden").expect(0)
    verdicts = workspace("run", "--threads", "1", PLANTED="2").expect(1).verdicts
    assert verdicts == {"sampled": "unproved", "variance": "failed"}
