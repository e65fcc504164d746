import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from goldmatrix import Context
from goldmatrix.worker.cases.random_stream import KNOT_GRID, Stream, quantiles, rounded


def draw(t):
    net = t.module(torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.BatchNorm1d(3)))
    return [t.randn(3, 4), t.rand((5,)), t.randint(-3, 9, (6,)), t.tensor([0.1]), *net.state_dict().values()]


def test_the_inputs_never_change():
    """Every stored golden depends on these bits."""
    digests = {}
    for dtype in ("float64", "float32", "float16", "bfloat16"):
        t = Context("suite::case", dtype, "cpu")
        draw(t)
        digests[dtype] = t._close()
    assert digests == {
        "float64": "1:99d41199694293ff",
        "float32": "1:b946c5b7ee6ef5e8",
        "float16": "1:b6c28913f34e2d87",
        "bfloat16": "1:96e1b97ea6a89a57",
    }


def test_no_knot_depends_on_the_last_bits_of_the_c_library():
    assert np.abs(quantiles() * KNOT_GRID % 1 - 0.5).min() / KNOT_GRID > 1e-13


def test_normal_values_are_normal_and_use_every_bit():
    values = Stream(1).normal(1_000_000)
    assert [values.mean(), values.std(), (values**4).mean()] == pytest.approx([0, 1, 3], abs=0.03)
    assert (values.astype(np.float32).view(np.uint32) & 1).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_reference_sees_the_very_same_values(dtype):
    t, reference = Context("a", dtype, "cpu"), Context("a", dtype, "cpu", reference=True)
    assert (reference.dtype, reference.nominal_dtype) == (torch.float64, t.dtype)
    for narrow, wide in zip(draw(t), draw(reference), strict=True):
        assert wide.dtype == (torch.float64 if narrow.is_floating_point() else torch.int64)
        assert torch.equal(narrow.to(wide.dtype), wide)


def test_the_id_alone_seeds_the_draws():
    def first(case_id, seed):
        torch.manual_seed(seed)
        return draw(Context(case_id, "float32", "cpu"))[4]

    assert torch.equal(first("a", 1), first("a", 2))
    assert not torch.equal(first("a", 1), first("b", 1))


@given(st.lists(st.floats(width=32), min_size=1), st.sampled_from(["float16", "bfloat16"]))
def test_rounding_agrees_with_torch(values, dtype):
    expected = torch.tensor(values).to(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(rounded(np.array(values), dtype), expected)


def test_a_shared_model_gets_its_weights_back():
    model = torch.nn.Linear(4, 4)
    before = model.weight.detach().clone()
    t = Context("a", "bfloat16", "cpu")
    t.module(model, keep_weights=True)(t.randn(4)).sum().backward()
    assert torch.equal(model.weight, before.bfloat16())
    t._close()
    assert (model.weight.dtype, model.weight.grad) == (torch.float32, None)
    assert torch.equal(model.weight, before)
