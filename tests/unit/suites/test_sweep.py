"""The parts of the operator sweep, in this process."""

import itertools

import numpy as np
import pytest
import torch
from _sweep import OPERATORS, by_formula, by_torch, large_rows, rows
from _sweep.layouts import REPEATING, SHRUNK, laid_out, layouts_for
from _sweep.summary import FULL
from hypothesis import given
from hypothesis import strategies as st

from goldmatrix.worker.cases.context import Context
from goldmatrix.worker.cases.outputs import capture

BY_NAME = {operator.name: operator for operator in OPERATORS}


def test_the_table_has_at_least_150_operators_each_once():
    assert len(BY_NAME) == len(OPERATORS) >= 150


@pytest.mark.parametrize("operator", OPERATORS, ids=list(BY_NAME))
def test_a_formula_and_its_gradients_agree_with_torch_in_float64(operator):
    """Float32's limits would hide a formula that is slightly wrong, and with it a kernel that is."""
    form = "backward" if "backward" in operator.forms else "forward"
    if operator.name == "embedding_bag_by_frequency":  # its gradient has an upstream fault, in float64 too
        form = "forward"
    for option in operator.options:
        settings = {"option": option, "size": "tail", "values": "normal", "form": form}
        formula, by_kernel = (
            capture(way(operator, Context("id", operator.dtypes[0], "cpu", reference=True), **settings))
            for way in (by_formula, by_torch)
        )
        assert formula.keys() == by_kernel.keys()
        for name, tensor in formula.items():
            assert tensor.data.shape == by_kernel[name].data.shape
            # Some kernels hold constants, such as 1/6, in float32.
            np.testing.assert_allclose(by_kernel[name].values(), tensor.values(), 1e-7, 1e-10, err_msg=name)


@pytest.mark.parametrize("name", ["conv2d", "addmm", "layer_norm", "sum"])
def test_every_pair_of_settings_meets_in_far_fewer_cases_than_their_product(name):
    operator = BY_NAME[name]
    chosen = [row for row in rows(operator) if row["size"] != "empty"]
    axes = {axis: {row.get(axis) for row in chosen} for row in chosen for axis in row}
    operands = axes.keys() - {"dtype", "option", "size", "values", "form", "grad", "out"}
    assert axes["size"] == set(operator.sizes) - {"empty"}
    assert axes["form"] == {"forward", *operator.forms.split()}
    assert axes["values"] == set(operator.values)
    assert axes["grad"] >= {"transposed", "sliced", "expanded"}
    axes["dtype"] = {"float32", "bfloat16", "float16"}
    general = sorted(axes.keys() & {"dtype", "option", "size", "values"})
    first = next(iter(operator.operands(*operator.sizes["tail"])))
    chosen += [
        {"size": size, first: layout} for size in ("tall", "long") for layout in (*REPEATING, *SHRUNK)
    ]  # barred
    for a, b in [*itertools.combinations(general, 2), *itertools.product(general, operands)]:
        assert {(row.get(a), row.get(b)) for row in chosen} >= set(itertools.product(axes[a], axes[b])), (
            a,
            b,
        )
    assert len(chosen) < np.prod([len(values) for values in axes.values()]) / 20


def test_a_mask_with_a_structure_is_never_laid_out_so_that_it_repeats():
    repeated = {
        r["option"] for r in rows(BY_NAME["scaled_dot_product_attention"]) if r.get("mask") in REPEATING
    }
    assert repeated == {"bias"}


def test_large_sums_get_each_dense_layout_far_from_zero():
    far = [row for row in large_rows(BY_NAME["batch_norm"]) if row["values"] == "far"]
    assert {(row["option"], row.get("x")) for row in far if row["dtype"] == "float32"} == set(
        itertools.product(["train", "eval"], [None, "channels_last"])
    )


@given(st.lists(st.integers(2, 4), min_size=1, max_size=5), st.data())
def test_a_layout_is_odd_and_torch_sees_the_values_that_the_formula_does(shape, data):
    layout = data.draw(st.sampled_from(layouts_for(len(shape), repeating=True)))
    values = np.arange(np.prod(shape), dtype=float).reshape(shape)
    laid = laid_out(values, layout)
    tensor = torch.from_numpy(laid.memory).as_strided(laid.shape, laid.strides, laid.offset)
    assert not tensor.is_contiguous()
    assert np.array_equal(tensor.numpy(), laid.values())
    assert np.array_equal(laid.values(), values) == (layout not in REPEATING)
    assert np.array_equal(np.isnan(laid.memory), laid.gaps())


@given(st.integers(FULL.whole + 1, 50_000), st.sampled_from([0.0, 7.0, np.nan, np.inf]), st.data())
def test_one_wrong_element_shows_in_the_sums_even_among_nans(count, wrong, data):
    right = np.resize([1.0, np.nan, -np.inf, 2.0], count)
    place = data.draw(st.integers(0, count - 1))
    spoiled = right.copy()
    spoiled[place] = 3.0 if np.isnan(right[place]) and np.isnan(wrong) else wrong
    before, after = (FULL.sums(flat, "float32", "special") for flat in (right, spoiled))
    assert (np.abs(before - after) > 0.03).sum() == 1
