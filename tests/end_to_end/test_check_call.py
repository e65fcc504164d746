"""``golden.check_call``, and ``golden.check`` under autocast."""

from support.workspace import with_pytest

TESTS = """
import os, pytest, torch
from torch import nn

def given(name):
    return float(os.environ.get(name, 1))

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 8))

    def forward(self, x):
        y = super().forward(x) * given("EDITED")
        return y if y.dtype == torch.float64 else y * given("PLANTED")

def test_unseeded_module(golden):
    torch.seed()
    net, x = Net(), torch.randn(16, 32)
    torch.backends.cudnn.benchmark, state = True, torch.get_rng_state()
    y = golden.check_call(net, x)
    after = torch.get_rng_state()
    assert (net[1].num_batches_tracked, torch.backends.cudnn.benchmark) == (1, True)
    torch.set_rng_state(state)
    assert torch.equal(y, net(x)) and torch.equal(after, torch.get_rng_state())

def gradient(x, w, *, scale):
    (x.mul_(scale) @ w).tanh().sum().backward()
    return w.grad

def test_gradient(golden):
    torch.manual_seed(0)
    x, w = torch.randn(8, 32).bfloat16(), (torch.randn(32, 8) / 8).bfloat16().requires_grad_()
    golden.check_call(gradient, x, w, scale=0.5)

@pytest.fixture(scope="module")
def probabilities():
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(16, 32)
    with torch.autocast("cpu"):
        return net(x * (1 + (given("OTHER_ROUNDING") - 1) * torch.randn(16, 32))).float().softmax(1)

def test_autocast_output(golden, probabilities):
    golden.check(probabilities)

def test_call_under_autocast(golden):
    torch.manual_seed(0)
    with torch.autocast("cpu"), torch.no_grad():
        golden.check_call(nn.Linear(32, 32), torch.randn(16, 32))
"""


def test_a_call_is_judged_before_and_after_it_is_recorded(workspace):
    workspace.write("test_net.py", TESTS)
    pytest = with_pytest(workspace)
    pytest("-k", "not autocast_output", PLANTED="1.001").expect(1, "1 failed, 2 passed", "2 new")
    pytest("--update-golden").expect(0, "4 added")
    pytest(OTHER_ROUNDING="1.002").expect(0, "2 close", "2 identical")
    done = pytest(EDITED="1.001", OTHER_ROUNDING="2").expect(
        1, "2 failed, 2 passed", "--golden-new-reference"
    )
    assert "code or data that the case imports has changed" in done.text
