"""Outputs that jump where rounding flips a ReLU, a max-pool or a top-k."""

import shutil

import pytest

DEEP = """
from torch import nn

@case(dtypes=["bfloat16"])
def deep(t):
    layers = [t.module(nn.Linear(24, 24)) for _ in range(10)]
    x = nn.functional.max_pool1d(layers[0](t.randn(4, 32, 24)).mT, 2).mT
    for layer in layers[1:]:
        x = x + layer(x).relu_() / 2
    (gradient,) = torch.autograd.grad(x, layers[0].weight, t.randn(x.shape))
    return gradient * (planted() if t.dtype != torch.float64 else float(os.environ.get("IN_FLOAT64", 1)))
"""
# The last value lies so far above zero that none of the envelope's runs crosses it.
RARE = """
@case
def rare(t):
    x = t.rand(8, low=1, high=2).requires_grad_()
    y = x / 3
    edge = t.tensor([0.0] * 6 + [1 - 1e-5, 1.0]) * y.detach()
    if t.dtype == torch.float32:
        y = y + (y * (planted() - 1)).detach()
    return torch.autograd.grad((y - edge * (1 - float(os.environ["GAP"]))).relu().sum(), x)[0]
"""


@pytest.mark.slow
def test_a_deep_relu_network_gets_a_tight_limit_that_still_knows_its_reference(workspace):
    workspace.suite(DEEP)
    (case,) = workspace("update-golden").expect(0, "1 added", "checking 1 case for").cases.values()
    assert (case["verdict"], case["margin"] < 0.6, case["sensitivity"] < 0.05) == ("new", True, True)
    assert list(workspace("run", PLANTED="1.008").expect(0).verdicts.values()) == ["close"]
    # The limit that includes the jumps would pass this. And so would a replay that set the reference aside.
    done = workspace("run", PLANTED="1.08", IN_FLOAT64="1.08").expect(1)
    first, second, third = sorted((workspace.folder / "runs").glob("2*"))
    workspace("compare", first, second).expect(0, "1 close")
    for honest in (first, second):
        workspace("compare", honest, third).expect(1, "a scale: the values are 1.0")
    shutil.rmtree(first / "tensors")  # the same bits need neither the outputs nor the replay
    workspace("compare", first, first).expect(0, "the same bits")
    (case,) = done.cases.values()
    assert [c["against"] for c in case["comparisons"] if c["fault"]] == ["reference"]


def test_a_flip_passes_only_within_rounding_of_its_tie(workspace):
    workspace.suite(RARE)
    done = workspace("run", GAP=str(2**-23), PLANTED=str(1 - 3e-7)).expect(0)
    assert done.cases["rare"]["produced"]["second_look"]
    workspace("run", GAP=str(2**-23), PLANTED=str(1 - 1e-4)).expect(
        1, "Rounding can't explain 1 decision at a ReLU"
    )
    # With no value near a tie, a replay could accept nothing.
    assert "checking 1 case" not in workspace("run", GAP="1e-5", PLANTED=str(1 - 1e-4)).expect(1).text


@pytest.mark.slow
def test_each_rank_replays_its_own_branches_and_draws(workspace):
    workspace.suite("""
        import torch.distributed as dist

        @case(dtypes=["bfloat16"], ranks=2)
        def masked(t):
            x = (t.randn(2, 64, 64)[t.rank] @ t.randn(64, 64, std=0.125)).tanh()
            if t.rank:
                x = torch.nn.functional.dropout(x)
            y = torch.where(x > 0.3, x + 4, x)
            dist.all_reduce(y)
            return y * (1 if t.dtype == torch.float64 else planted())
        """)
    (case,) = workspace("update-golden").expect(0, "1 added").cases.values()
    assert (bool(case["produced"]["second_look"]), case["sensitivity"] < 0.04) == (True, True)
    workspace("run", PLANTED="1.05").expect(1)
