"""``golden.check_call``, and ``golden.check`` under autocast."""

from support.workspace import with_pytest

TESTS = """
import os, pytest, torch
import numpy as np
from torch import nn

def given(name):
    return float(os.environ.get(name, 1))

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 8))

    def forward(self, x):
        y = super().forward(x) * given("EDITED")
        return y if y.dtype == torch.float64 else y * given("PLANTED")

def test_unseeded_arguments(golden):
    torch.manual_seed(0)
    net = Net()
    net[4].weight.data *= given("WEIGHTS")
    torch.seed()
    x = torch.randn(16, 32)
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

def test_outside_autocast(golden):
    x = torch.linspace(0, 1, 64).view(8, 8)
    with torch.autocast("cpu"):
        x @ x
    golden.check(x @ x * given("OUTSIDE"))

def test_a_closure_with_an_optimiser_and_numpy(golden):
    torch.manual_seed(0), np.random.seed(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    optimiser, x = torch.optim.SGD(net.parameters(), 0.1, 0.9), torch.randn(16, 8, requires_grad=True)

    def step(x):
        net(x.relu_() * np.random.beta(2, 2)).square().mean().backward()
        optimiser.step()
        return net[0].weight, net[0].weight.grad

    step(x * 2)
    golden.check_call(step, x * 2)
    assert net[1].num_batches_tracked == 2

def test_call_under_autocast(golden):
    torch.manual_seed(0)
    with torch.autocast("cpu"), torch.no_grad():
        golden.check_call(nn.Linear(32, 32), torch.randn(16, 32))
"""


def test_a_call_is_judged_before_and_after_it_is_recorded(workspace):
    workspace.write("test_net.py", TESTS)
    pytest = with_pytest(workspace)
    pytest("-k", "not (autocast_output or outside)", PLANTED="1.001").expect(1, "1 failed, 3 passed", "3 new")
    pytest("--update-golden").expect(0, "6 added")
    pytest(OTHER_ROUNDING="1.002").expect(0, "2 close", "4 identical")
    for change in ("EDITED", "WEIGHTS"):
        done = pytest(OTHER_ROUNDING="2", OUTSIDE="1.005", **{change: "1.01"}).expect(1, "3 failed, 3 passed")
        done.expect(1, "its code or its weights have changed", "--golden-new-reference", "uses autocast")
